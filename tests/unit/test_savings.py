"""The estimate of the time that a run saved, on logs whose true saving is known."""

import numpy as np
import pytest

from verl_ext.core.savings import estimate_savings

WHOLE, FORWARD = 1_000_000, 1e-5


def log(steps, fixed=0.0, reused_share=0.0):
    """A run whose passes cost ``fixed`` seconds and a rate for each token, and what stock verl's would have added."""
    metrics, added = [], 0.0
    for trained in np.random.default_rng(0).uniform(0.2, 0.6, steps) * WHOLE:
        passed = trained * (1 - reused_share)
        timers = {
            "update_actor": fixed + 4 * FORWARD * trained,
            "old_log_prob": bool(passed) * fixed + FORWARD * passed,
        }
        tokens = {"trained": trained, "scored": passed, "reused": trained - passed}
        metrics.append(
            {f"timing_s/{name}": value for name, value in {**timers, "step": 60 + sum(timers.values())}.items()}
            | {f"ext/tokens/{name}": value for name, value in tokens.items()}
            | {"perf/total_num_tokens": WHOLE, "ext/rows/skipped": 7}
        )
        added += 4 * FORWARD * (WHOLE - trained) + FORWARD * (WHOLE - passed)
    return metrics, added


@pytest.mark.parametrize("reused_share", [0, 0.25, 1])
def test_fixed_costs_and_a_slow_first_step_are_not_counted_as_saved(reused_share):
    metrics, added = log(40, fixed=20, reused_share=reused_share)
    metrics[0]["timing_s/update_actor"] += 300
    savings = estimate_savings([{"val-core/acc": 0.1}, *metrics])
    assert savings.likely == pytest.approx(added, rel=0.1) and savings.most > 1.5 * added
    assert savings.steps == savings.chosen["left rows out of the update"] == 40
    assert ("took old log-probs from the update in 40" in str(savings)) == bool(reused_share)


def test_a_short_run_gets_only_the_bound():
    metrics, added = log(3)
    savings = estimate_savings(metrics)
    assert savings.likely is None and savings.most == pytest.approx(added) and "about" not in str(savings)


def test_so_does_one_that_trained_on_few_of_its_tokens():
    metrics, _ = log(40)
    assert estimate_savings(step | {"perf/total_num_tokens": 4 * WHOLE} for step in metrics).likely is None


def test_a_run_that_spared_nothing_gets_no_estimate():
    metrics, _ = log(10)
    whole = {"ext/tokens/trained": WHOLE, "ext/tokens/scored": WHOLE, "ext/rows/skipped": 0}
    assert estimate_savings([step | whole for step in metrics]) is None
    assert estimate_savings([{"timing_s/step": 1.0, "timing_s/update_actor": 0.5}]) is estimate_savings([]) is None
