from collections import Counter

import numpy as np
import pytest

from verl_ext.commands.report.curves import Study, crossing, smooth, target_of
from verl_ext.commands.report.verdict import describe_baseline, judge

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
    assert verdict.text == (
        "reached the target (48.0%) 1.4x sooner (1.1-1.7, 3 seeds). It ended at 50.0%, and the baseline at 50.0%."
    )
    assert verdict.estimate == pytest.approx((1.4, 1.140, 1.719), abs=2e-3)
    assert judge(arms, "ours")["grpo"].text.startswith("reached the target (48.0%) 1.4x later (1.1-1.7, 3 seeds).")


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
        ([run(RISE, 20)], [run(RISE)], "from 1 seed: it was at the target (48.0%) 2.0x sooner. Run 3 or more seeds"),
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
    assert "too little to tell" in verdict.text and words in verdict.text and not verdict.claims_difference


def test_an_arm_that_had_the_time_and_never_arrived_is_slower():
    verdict = judge({"grpo": [run(RISE)] * 3, "ours": [run(RISE / 2, 19)] * 3}, "grpo")["ours"]
    assert "at least 2.00x later" in verdict.text and "3 of its 3 seeds did not reach it" in verdict.text


def text_of(theirs, ours, target=None):
    return judge({"grpo": theirs, "ours": ours}, "grpo", target)["ours"].text


@pytest.mark.parametrize("tail", [[0.02], [0.5, 0.3, 0.1, 0.02, 0.02]])
def test_a_fall_is_said_first_with_each_arms_last_score(tail):
    fallen = [run([*np.linspace(0.1, 0.61, 41 - len(tail)), *tail], 5)] * 3
    text = text_of([run(RISE)] * 3, fallen)
    assert text.startswith("fell from 61.0% to 2.0% in 3 of its 3 seeds. It ended 48.0 points lower")
    assert "at 2.0%, and the baseline at 50.0%. It reached the target (48.0%)" in text
    assert describe_baseline(Study({"a": fallen, "b": [run(RISE)]}, "a")).startswith("fell from 61.0% to 2.0%")


def test_one_fallen_seed_is_not_hidden_by_the_mean():
    ours = [run(RISE, 5)] * 7 + [run([*RISE[:-2], 0.3, 0.1], 5)]
    assert text_of([run(RISE)] * 3, ours).startswith("fell from 48.0% to 10.0% in 1 of its 8 seeds.")


@pytest.mark.parametrize("steps", [2, 9, 30])
def test_a_short_seed_does_not_lower_the_target(steps):
    text = text_of([run(RISE), run(RISE), run(RISE[:steps])], [run(np.minimum(2 * RISE - 0.1, 0.3))] * 3)
    assert text.startswith("ended 20.0 points lower") and "the target (48.0%)" in text and "sooner" not in text
    assert text.endswith("The times leave out 1 of the baseline's 3 seeds, which stopped too early.")


def test_a_baseline_that_never_arrived_has_no_time_to_compare_but_has_an_end():
    text = text_of([run(RISE, 20)] * 3, [run(RISE + 0.1 * np.linspace(0, 1, 41))] * 3, target=0.6)
    assert text.startswith("ended 10.0 points higher") and "3 of the baseline's 3 seeds did not reach" in text


@pytest.mark.parametrize("whose", ["this arm", "the baseline"])
def test_a_log_that_begins_at_the_target_has_no_arrival(whose):
    whole = run([*RISE, *[0.5] * 9])
    resumed = {step: values for step, values in whole.items() if step > 42}
    arms = [[whole] * 3, [whole, whole, resumed]][:: 1 if whose == "this arm" else -1]
    text = text_of(*arms)
    assert f"a log of {whose} begins at a resume, at step 43" in text and "its arrival is unknown" in text
    assert "later" not in text and "sooner" not in text


def test_a_first_validation_that_is_at_the_target_is_no_arrival_either():
    late = run([0.5] * 5, every=10)
    del late[0]
    assert "at its first validation, at step 10, so its arrival is unknown" in text_of([run(RISE)] * 2, [late] * 2)


def test_a_narrow_interval_around_1_is_no_difference():
    seeds = [run(RISE, each) for each in (9.85, 10, 10.15)]
    assert text_of(seeds, seeds).startswith(
        "no difference in reaching the target (48.0%), within 0.97x-1.03x (3 seeds)."
    )


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [([*RISE, *[0.5] * 20], [*RISE, *np.linspace(0.5, 0.69, 20)]), ([0.5] * 10, np.linspace(0.5, 0.69, 10))],
)
def test_a_higher_end_is_said_first_where_speed_cannot_be_told(theirs, ours, seeds):
    text = text_of([run(theirs)] * seeds, [run(ours)] * seeds)
    assert text.startswith("ended 19.0 points higher") and "at 69.0%, and the baseline at 50.0%" in text


def test_last_scores_come_with_their_steps_if_those_differ_and_with_their_crashes():
    ours = run(RISE[:31])
    ours[30]["val-aux/a/crashed"] = 50
    text = text_of([run(RISE)], [ours])
    assert "at 40.0% at step 30 with 50 crashed episodes, and the baseline at 50.0% at step 40" in text


def test_without_timings_it_counts_steps_and_a_lost_step_does_not_matter():
    slow = [run(RISE, 10, every=2) for _ in range(3)]
    assert "counted in steps" in judge({"grpo": slow, "ours": [run(RISE, None)] * 3}, "grpo")["ours"].text
    del slow[0][7]
    assert judge({"grpo": slow, "ours": [run(RISE, 5)] * 3}, "grpo")["ours"].estimate.ratio == pytest.approx(4)


@pytest.mark.parametrize("seeds", [2, 3, 8])
@pytest.mark.parametrize(("noise", "validations"), [(0.003, 20), (0.03, 20), (0.01, 5)])
def test_two_sets_of_seeds_of_one_arm_seldom_differ(seeds, noise, validations):
    rng, claims = np.random.default_rng(0), Counter()
    for _ in range(100):
        arms = {name: [learner(rng, 1, noise, validations) for _ in range(seeds)] for name in "ab"}
        verdict = judge(arms, "a")["b"]
        claims.update(speed=verdict.claims_difference, end=" points " in verdict.text, fall="fell" in verdict.text)
    assert max(claims.values()) < 10, claims


def test_a_true_difference_is_found():
    rng, found = np.random.default_rng(0), []
    for _ in range(50):
        arms = {name: [learner(rng, pace) for _ in range(5)] for name, pace in (("a", 1), ("b", 2))}
        found.append(judge(arms, "a")["b"])
    assert sum(each.claims_difference for each in found) >= 45
    assert sum(each.estimate.low < 2 < each.estimate.high for each in found) >= 45
