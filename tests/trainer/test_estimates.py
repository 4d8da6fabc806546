"""verl's score, length and entropy metrics estimate what stock verl would have logged."""

from statistics import fmean

import numpy as np
import pytest
import torch
from harness import reference
from harness.records import identity, passed

PROMPTS, MAX_REST, SPOT_CHECK = 64, 2, 4


def turns_stood_for(run):
    """By uid. The dataloader goes round in order, and a hopeless prompt rests once its first group is back."""
    turn, last, counts = -1, {}, {}
    for row in run.rows("dispatch"):
        index = int(row["index"])
        turn += (index - turn - 1) % PROMPTS + 1
        is_spot_check = index % 2 == 0 and index in last and (turn - last[index]) // PROMPTS <= MAX_REST
        counts[row["uid"]], last[index] = SPOT_CHECK if is_spot_check else 1, turn
    return counts


def test_a_resting_prompt_that_is_sent_counts_for_the_turns_that_others_sat_out(runs):
    run, counts = runs.resting, turns_stood_for(runs.resting)
    assert set(counts.values()) == {1, SPOT_CHECK}
    for step in run.steps:
        rows, metrics = run.rows("fresh", step), run.metrics[step]
        weights = np.array([counts[row["uid"]] for row in rows])
        scores, lengths = [passed(row) for row in rows], [len(row["responses"]) for row in rows]
        for name in ("critic/score/mean", "critic/rewards/mean", "ext/groups/unprefixed_pass_rate"):
            assert metrics[name] == pytest.approx(np.average(scores, weights=weights))
        assert metrics["response_length/mean"] == pytest.approx(np.average(lengths, weights=weights))
        assert (metrics["response_length/min"], metrics["response_length/max"]) == (min(lengths), max(lengths))
        surprise = [-float(row["rollout_log_probs"].sum()) for row in rows]
        assert metrics["actor/entropy"] == pytest.approx(weights @ surprise / (weights @ lengths), rel=1e-4)


def test_resting_raises_the_score_of_the_rollouts_but_not_the_logged_one(runs):
    run, steps = runs.resting, runs.resting.steps[2:]
    assert fmean(passed(row) for step in steps for row in run.rows("fresh", step)) > 0.33
    assert fmean(run.metrics[step]["critic/score/mean"] for step in steps) == pytest.approx(0.25, abs=0.04)


def test_without_the_pass_the_entropy_is_still_the_whole_batchs(runs):
    run, counts, expected = runs.resting, turns_stood_for(runs.resting), []
    for step in run.steps:
        rows, model = run.rows("fresh", step), reference.load(run.model, run.mini_batches(step)[0][0]["weights"])
        assert not run.events("_compute_old_log_prob", step)
        with torch.no_grad():
            total = sum(counts[row["uid"]] * float(reference.response_entropy(model, row).sum()) for row in rows)
        expected.append(total / sum(counts[row["uid"]] * len(row["responses"]) for row in rows))
    assert fmean(run.metrics[step]["actor/entropy"] for step in run.steps) == pytest.approx(fmean(expected), rel=0.06)


@pytest.mark.parametrize("run", ["one_rank", "thinned"], indirect=True)
def test_an_entropy_from_the_passes_leaves_prefixed_rows_out_and_weighs_the_others(run):
    assert run.prefixes
    for step in run.steps:
        trained, model = set(map(identity, run.trained(step))), run.mini_batches(step)[0][0]["weights"]
        rows, model = (
            [row for row in run.rows("fresh", step) if row["uid"] not in run.prefixes],
            reference.load(run.model, model),
        )
        with torch.no_grad():
            sums = [
                run.weight(row) * reference.response_entropy(model, row).sum()
                for row in rows
                if identity(row) in trained
            ]
        tokens = sum(len(row["responses"]) for row in rows)
        assert run.metrics[step]["actor/entropy"] == pytest.approx(float(sum(sums)) / tokens, rel=1e-3)
