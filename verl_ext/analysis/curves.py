"""A run's validation scores: what they are, their smoothed curve, and when it reaches a target."""

import re
import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from verl_ext.analysis.logs import Metrics, series

Arms = dict[str, list[Metrics]]
"""name -> one run for each seed"""
Curve = dict[int, float]
"""step -> score"""

SHARE_OF_GAIN = 0.95
"""A curve flattens toward its peak, so the moment at which it touches the very top is mostly noise."""
_SCORE = re.compile(r"val-core/(.+)/(?:acc|reward)/mean@\d+")
_ROUNDING = 1e-6  # TensorBoard stores 32-bit floats


def scores(values: Mapping[str, float]) -> dict[str, float]:
    return {match[1]: value for name, value in values.items() if (match := _SCORE.fullmatch(name))}


def benchmarks_of(run: Metrics) -> set[str]:
    return {name for values in run.values() for name in scores(values)}


def shared_benchmarks(arms: Arms) -> list[str]:
    """Those that every run has, so that all means are over the same."""
    return sorted(set.intersection(*(benchmarks_of(run) for runs in arms.values() for run in runs)))


def are_accuracies(arms: Arms, benchmarks: Sequence[str]) -> bool:
    """verl copies a bare score into ``acc``, so only the values can tell. A mean reward may lie in 0 to 1 by chance."""
    for run in (run for runs in arms.values() for run in runs):
        names = {name for values in run.values() for name in values}
        names = {name for name in names if (match := _SCORE.fullmatch(name)) and match[1] in benchmarks}
        if any("/reward/mean@" in name for name in names):
            names |= {"critic/score/min", "critic/score/max"}
        if any(not 0 <= value <= 1 for name in names for value in series(run, name).values()):
            return False
    return True


def curve(run: Metrics, benchmarks: Sequence[str]) -> Curve:
    """The mean score at each validation."""
    by_step = {step: scores(values) for step, values in run.items()}
    complete = {step: found for step, found in by_step.items() if benchmarks and found.keys() >= set(benchmarks)}
    return {step: statistics.fmean(found[name] for name in benchmarks) for step, found in complete.items()}


def best_step(points: Curve) -> int:
    top = max(points.values())
    return next(step for step, score in points.items() if score >= top - _ROUNDING * abs(top))


def smooth(points: Curve) -> Curve:
    """The median of each three validations. It removes a lone spike, and leaves a steady rise as it is.

    The last one has no successor, so it counts only as far as the trend before it goes (Tukey's rule for ends).
    """
    raw = list(points.values())
    if len(raw) < 3:
        return points
    inner = [raw[0], *(statistics.median(raw[index - 1 : index + 2]) for index in range(1, len(raw) - 1))]
    last = statistics.median([raw[-1], inner[-1], 3 * inner[-1] - 2 * inner[-2]])
    return dict(zip(points, [*inner, last], strict=True))


def noise(points: Curve) -> float:
    """The standard deviation of one validation, from how far each lies off the line between its neighbours."""
    raw = list(points.values())
    misses = [abs(raw[index] - (raw[index - 1] + raw[index + 1]) / 2) for index in range(1, len(raw) - 1)]
    return statistics.median(misses) / (0.6745 * 1.5**0.5) if misses else 0.0


def start_and_peak(baseline: Sequence[Curve]) -> tuple[float, float]:
    """The mean first score, and the highest smoothed score that every seed reaches."""
    start = statistics.fmean(next(iter(points.values())) for points in baseline)
    return start, min(max(smooth(points).values()) for points in baseline)


def target_of(baseline: Sequence[Curve]) -> float:
    start, peak = start_and_peak(baseline)
    return min(start + SHARE_OF_GAIN * (peak - start), peak)


class Crossing(NamedTuple):
    step: float
    """Interpolated between two validations."""
    gap: int
    """How many steps lie between those."""


def crossing(points: Curve, target: float) -> Crossing | None:
    """Where the smoothed curve first reaches ``target``."""
    smoothed, lowest = list(smooth(points).items()), target - _ROUNDING * abs(target)
    if smoothed[0][1] >= lowest:
        return Crossing(smoothed[0][0], smoothed[0][0])
    for (early, low), (late, high) in pairwise(smoothed):
        if high >= lowest:
            return Crossing(early + (late - early) * min((target - low) / (high - low), 1), late - early)
    # A run that was stopped on arriving has no later validation to confirm it. It counts if it was close before.
    if len(smoothed) > 1 and points[smoothed[-1][0]] >= lowest and smoothed[-1][1] >= target - 4 * noise(points):
        return Crossing(smoothed[-1][0], smoothed[-1][0] - smoothed[-2][0])
    return None
