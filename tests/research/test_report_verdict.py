import numpy as np
import pytest

from verl_ext.analysis.curves import crossing, smooth, target_of
from verl_ext.analysis.verdict import judge

SCORE = "val-core/a/acc/mean@1"


def run(scores, seconds=10, every=1):
    steps = {step: {"timing_s/step": seconds} if seconds and step else {} for step in range(len(scores) * every)}
    for index, score in enumerate(scores):
        steps[index * every][SCORE] = score
    return steps


def learner(rng, pace=1.0, noise=0.01, validations=20, spread=0.1):
    """Seeds differ in pace and in height, and each validation has its own error."""
    times = np.linspace(0, 4, validations + 1) * pace * rng.lognormal(0, spread)
    return run(0.2 + rng.normal(0.4, 0.005) * (1 - np.exp(-times)) + rng.normal(0, noise, len(times)), every=2)


RISE = np.linspace(0.1, 0.5, 41)


def test_a_speed_up_by_hand():
    arms = {"grpo": [run(RISE, each) for each in (13, 14, 15)], "ours": [run(RISE, each) for each in (9, 10, 11)]}
    verdict = judge(arms, "grpo")["ours"]
    # The logarithm's standard error is 0.071, with 3.6 degrees of freedom.
    assert verdict.text == "reached the baseline's peak 1.4x sooner (1.1-1.7, 3 seeds)."
    assert verdict.estimate == pytest.approx((1.4, 1.140, 1.719), abs=2e-3)
    assert judge(arms, "ours")["grpo"].text == "reached the baseline's peak 1.4x later (1.1-1.7, 3 seeds)."


@pytest.mark.parametrize("place", [2, 5, 8])
def test_one_lucky_validation_does_not_set_the_target(place):
    scores = dict(enumerate([0.1, 0.2, 0.3, 0.4, 0.5, 0.5, 0.5, 0.5, 0.5]))
    assert smooth(scores) == scores
    assert target_of([scores | {place: 0.9}]) == pytest.approx(0.48)


def test_a_run_that_was_stopped_on_arriving_has_arrived_but_one_with_a_lucky_end_has_not():
    scores = dict(enumerate([0.70, 0.73, 0.74, 0.77, 0.79, 0.79, 0.78, 0.81]))
    assert crossing(scores, 0.8).step == 7 and crossing(scores | {7: 0.95}, 0.9) is None


@pytest.mark.parametrize(
    ("theirs", "ours", "words"),
    [
        ([run(RISE, 20)], [run(RISE)], "from 1 seed: it was at the baseline's peak 2.0x sooner. Run 3 or more seeds"),
        ([run(RISE)] * 2, [run([0.1, 0.9])] * 2, "only 2 validations"),
        ([run([0.3, 0.32, 0.29, 0.31, 0.3])] * 2, [run(RISE)] * 2, "has not risen above the noise"),
        ([run(RISE)] * 2, [run(RISE + 0.45)] * 2, "before it trained"),
        ([run(RISE)] * 3, [run(RISE, 5), run(RISE, 5), run(RISE[:20], 5)], "1 of its 3 seeds did not reach"),
        ([run(RISE, 9), run(RISE, 13)], [run(RISE, 8), run(RISE, 12)], "seeds of each arm would show"),
        ([run(RISE)] * 2, [{1: {}}] * 2, "share no validation benchmark"),
    ],
)
def test_too_little_to_tell_says_what_is_missing(theirs, ours, words):
    verdict = judge({"grpo": theirs, "ours": ours}, "grpo")["ours"]
    assert verdict.text.startswith("too little to tell") and words in verdict.text and not verdict.claims_difference


def test_an_arm_that_had_the_time_and_never_arrived_is_slower():
    verdict = judge({"grpo": [run(RISE)] * 3, "ours": [run(RISE / 2, 19)] * 3}, "grpo")["ours"]
    assert "at least 2.00x later" in verdict.text and "3 of its 3 seeds did not reach it" in verdict.text


def test_without_timings_it_counts_steps_and_a_lost_step_does_not_matter():
    slow = [run(RISE, 10, every=2) for _ in range(3)]
    assert "counted in steps" in judge({"grpo": slow, "ours": [run(RISE, None)] * 3}, "grpo")["ours"].text
    del slow[0][7]
    assert judge({"grpo": slow, "ours": [run(RISE, 5)] * 3}, "grpo")["ours"].estimate.ratio == pytest.approx(4)


@pytest.mark.parametrize("seeds", [2, 3, 8])
@pytest.mark.parametrize(("noise", "validations"), [(0.003, 20), (0.03, 20), (0.01, 5)])
def test_two_sets_of_seeds_of_one_arm_seldom_differ(seeds, noise, validations):
    rng, claims = np.random.default_rng(0), 0
    for _ in range(100):
        arms = {name: [learner(rng, 1, noise, validations) for _ in range(seeds)] for name in "ab"}
        claims += judge(arms, "a")["b"].claims_difference
    assert claims < 10


def test_a_true_difference_is_found():
    rng, found = np.random.default_rng(0), []
    for _ in range(50):
        arms = {name: [learner(rng, pace) for _ in range(5)] for name, pace in (("a", 1), ("b", 2))}
        found.append(judge(arms, "a")["b"])
    assert sum(each.claims_difference for each in found) >= 45
    assert sum(each.estimate.low < 2 < each.estimate.high for each in found) >= 45
