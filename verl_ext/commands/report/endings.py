"""How an arm ended: whether it fell from its peak, and its last score beside the baseline's."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from verl_ext.commands.report import curves
from verl_ext.commands.report.curves import Curve, show_score
from verl_ext.commands.report.intervals import Seeds, half_width
from verl_ext.io.logs import Metrics


class Ending(NamedTuple):
    """Of the seeds that did not stop short."""

    scores: list[float]
    noise: float
    step: int
    crashed: float
    """Episodes of their last validations."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    def show(self, percent: bool, with_step: bool) -> str:
        crashes = f" with {self.crashed:,.0f} crashed episode{'s' * (self.crashed > 1)}" * bool(self.crashed)
        return f"{show_score(self.mean, percent)}{f' at step {self.step}' * with_step}{crashes}"


def ending(runs: Sequence[Metrics], found: Sequence[Curve], benchmarks: Sequence[str]) -> Ending:
    full = [(run, points) for run, points in zip(runs, found, strict=True) if not curves.is_short(points, found)]
    return Ending(
        [points[max(points)] for _, points in full],
        statistics.fmean(curves.noise(points) for _, points in full),
        max(max(points) for _, points in full),
        sum(curves.crashes(run[max(points)], benchmarks) or 0 for run, points in full),
    )


def compare_endings(ours: Ending, theirs: Ending, percent: bool) -> tuple[str, float]:
    """A phrase with both scores, and the arm's lead. That is 0 unless it is more than chance would give."""
    gap, both = ours.mean - theirs.mean, (ours, theirs)
    shown, other = (each.show(percent, with_step=ours.step != theirs.step) for each in both)
    scale, form = (100, ".1f") if percent else (1, ".3g")
    if min(len(each.scores) for each in both) > 1:
        samples = [Seeds(max(statistics.variance(each.scores), each.noise**2), len(each.scores)) for each in both]
        margin = half_width(samples)
        basis = f"{scale * (abs(gap) - margin):{form}}-{scale * (abs(gap) + margin):{form}}"
    else:  # only the validations' noise is known, and seeds differ by more
        margin = max(3 * math.hypot(ours.noise, theirs.noise), 0.1 * max(abs(each.mean) for each in both))
        basis = "from 1 seed"
    if abs(gap) <= margin or show_score(ours.mean, percent) == show_score(theirs.mean, percent):
        return f"ended at {shown}, and the baseline at {other}", 0
    size = f"{scale * abs(gap):{form}}{' points' * percent} {'higher' if gap > 0 else 'lower'}"
    return f"ended {size} ({basis}): at {shown}, and the baseline at {other}", gap


def describe_fall(found: Sequence[Curve], percent: bool) -> str | None:
    if not (fallen := [points for points in found if _has_fallen(points)]):
        return None
    top = show_score(statistics.fmean(max(points.values()) for points in fallen), percent)
    last = show_score(statistics.fmean(points[max(points)] for points in fallen), percent)
    return f"fell from {top} to {last}" + f" in {len(fallen)} of its {len(found)} seeds" * (len(found) > 1)


def _has_fallen(points: Curve) -> bool:
    """By more than its noise, and by a quarter of its gain or a tenth of its score."""
    if len(points) < curves.FEWEST_VALIDATIONS:
        return False
    peak, first, last = max(curves.smooth(points).values()), points[min(points)], points[max(points)]
    least = min((peak - first) / 4, abs(peak) / 10) if peak > first else abs(peak) / 10
    return peak - last > max(4 * curves.noise(points), least)
