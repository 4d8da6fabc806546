import math

import pytest

from verl_ext.config import PrefixConfig
from verl_ext.core.prefix.buckets import classify
from verl_ext.core.records import PassCount
from verl_ext.core.signal import has_passed, measures, signal_metrics


@pytest.mark.parametrize("n", range(4, 33))
def test_the_four_measures_peak_at_one_half(n):
    found = [measures(PassCount(k, n)) for k in range(n + 1)]
    assert len(found[0]) == 4
    for name in found[0]:
        values = [each[name] for each in found]
        assert values[0] == values[n] == 0
        assert values == pytest.approx(values[::-1])
        assert all(values[k] < values[k + 1] for k in range(n // 2))


def test_metrics_of_a_hand_worked_step():
    assert signal_metrics([PassCount(passes, 4) for passes in (0, 2, 2, 4)], [4, 1, 0, 0]) == pytest.approx(
        {
            "complete": 4,
            "valid": 2,
            **{f"passes/{passes}": groups for passes, groups in enumerate([1, 0, 2, 0, 1])},
            "reward_entropy": 1 / 2,
            "filter_survival": 7 / 8 / 2,
            "advantage_energy": 4 / 9 / 2,
            "contrastive_pairs": 4 / 2,
            "unprefixed_pass_rate": 1 / 10,
        }
    )


@pytest.mark.parametrize(
    ("n", "sides", "expected"),
    [
        (4, "both", {1: "hard", 3: "easy"}),
        (5, "both", {1: "hard", 4: "easy"}),
        (8, "both", {1: "very_hard", 2: "hard", 6: "easy", 7: "very_easy"}),
        (8, "hard", {1: "very_hard", 2: "hard"}),
        (8, "easy", {6: "easy", 7: "very_easy"}),
        (10, "both", {1: "very_hard", 2: "hard", 8: "easy", 9: "very_easy"}),
        (16, "hard", {1: "very_hard", 2: "very_hard", 3: "hard", 4: "hard"}),
        (20, "easy", {15: "easy", 16: "easy", 17: "easy", 18: "very_easy", 19: "very_easy"}),
    ],
)
def test_buckets(n, sides, expected):
    buckets = {k: classify(PassCount(k, n), PrefixConfig(sides=sides)) for k in range(n + 1)}
    assert {k: bucket.value for k, bucket in buckets.items() if bucket} == expected


@pytest.mark.parametrize(
    ("score", "verdict", "threshold", "expected"),
    [
        (-0.2, True, 0.5, True),  # right, under a length penalty
        (-0.2, 1.0, 5, True),
        (0.9, 0, 0.5, False),  # wrong, with a large format bonus
        (-1.0, 0.0, 0, False),
        (-1.0, -1.0, 0.5, False),  # verl's copy of a bare score
        (0.1, 0.1, 0.5, False),
        (1.0, 1.0, 5, False),
        (-1.5, -1.0, 0.5, False),
        (0.5, None, 0.5, True),
        (math.nan, True, 0.5, None),
        (1.0, math.nan, 0.5, None),
        (math.inf, None, 0.5, None),
    ],
)
def test_passing(score, verdict, threshold, expected):
    assert has_passed(score, verdict, threshold) is expected
