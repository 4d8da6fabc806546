"""One sentence for each arm: whether it reached the baseline's score sooner, or what it would take to tell."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import stdtrit

from verl_ext.analysis import curves, spending
from verl_ext.analysis.curves import Arms
from verl_ext.analysis.logs import Metrics

FEWEST_VALIDATIONS, USUAL_SEEDS = 3, 3
_SMALLEST_OF_INTEREST = 1.1
_TOO_LITTLE = "too little to tell"


class Estimate(NamedTuple):
    """The baseline's mean cost over the arm's, and its 95% interval."""

    ratio: float
    low: float
    high: float


@dataclass(frozen=True)
class Verdict:
    text: str
    estimate: Estimate | None = None
    claims_difference: bool = False


class _Arrival(NamedTuple):
    cost: float
    """Of the whole run, if it never arrived."""
    blur: float
    """The standard deviation of a moment that is only known to lie between two validations."""
    arrived: bool


def judge(arms: Arms, baseline: str, target: float | None = None) -> dict[str, Verdict]:
    """For each arm but the baseline. Without a ``target``, it is the baseline's peak."""
    shared = curves.shared_benchmarks(arms)
    goal = "the baseline's peak" if target is None else "the target"
    verdicts = {}
    for name in (name for name in arms if name != baseline):
        benchmarks = shared or curves.shared_benchmarks({each: arms[each] for each in (baseline, name)})
        if obstacle := _obstacle(arms[baseline], arms[name], benchmarks, target):
            verdicts[name] = Verdict(f"{_TOO_LITTLE}: {obstacle}.")
            continue
        peak = curves.target_of([curves.curve(run, benchmarks) for run in arms[baseline]])
        level = peak if target is None else target
        for is_timed in (True, False):
            theirs, ours = (_arrivals(arms[each], benchmarks, level, is_timed) for each in (baseline, name))
            if theirs and ours:
                verdicts[name] = _compare(theirs, ours, goal, is_timed)
                break
    return verdicts


def _obstacle(
    baseline: Sequence[Metrics], arm: Sequence[Metrics], benchmarks: Sequence[str], target: float | None
) -> str | None:
    if not benchmarks:
        return "it and the baseline share no validation benchmark. Set trainer.test_freq, and the same data.val_files"
    theirs, ours = ([curves.curve(run, benchmarks) for run in runs] for runs in (baseline, arm))
    if (fewest := min(map(len, theirs + ours))) < FEWEST_VALIDATIONS:
        return (
            f"a run has only {_count(fewest, 'validation')}. A curve needs {FEWEST_VALIDATIONS}, and ten or more are "
            "better: lower trainer.test_freq, or train for longer"
        )
    start, peak = curves.start_and_peak(theirs)
    if target is None and peak - start <= 2 * statistics.fmean(map(curves.noise, theirs)):
        return (
            "the baseline's score has not risen above the noise of its validations. Train for longer, or validate on "
            "more problems"
        )
    return None


def _arrivals(runs: Sequence[Metrics], benchmarks: Sequence[str], target: float, is_timed: bool) -> list[_Arrival]:
    """In seconds or in steps. Empty if a run lacks the timings."""
    arrivals = []
    for run in runs:
        points = curves.curve(run, benchmarks)
        found = curves.crossing(points, target)
        step, gap = found or (max(points), 0)
        if (cost := spending.total_until(run, spending.seconds, step) if is_timed else step) is None:
            return []
        arrivals.append(_Arrival(cost, cost * min(gap / (step or 1), 1) / math.sqrt(12), found is not None))
    return arrivals


def _compare(theirs: Sequence[_Arrival], ours: Sequence[_Arrival], goal: str, is_timed: bool) -> Verdict:
    if not all(each.cost for each in (*theirs, *ours)):
        return Verdict(f"{_TOO_LITTLE}: a run was at {goal} before it trained. Name a higher score with --target.")
    if missed := sum(not each.arrived for each in theirs):
        return Verdict(
            f"{_TOO_LITTLE}: {missed} of the baseline's {_count(len(theirs), 'seed')} did not reach {goal}. Train for "
            "longer, or lower --target."
        )
    seeds = _count(len(ours), "seed") + (f" against {len(theirs)}" if len(theirs) != len(ours) else "")
    unit = "" if is_timed else ", counted in steps as the logs lack timings"
    ratio = statistics.fmean(each.cost for each in theirs) / statistics.fmean(each.cost for each in ours)
    missed = sum(not each.arrived for each in ours)
    shortfall = f"{missed} of its {len(ours)} seeds" if len(ours) > 1 else "its run"
    if min(len(theirs), len(ours)) < 2:
        seen = (
            f"{shortfall} did not reach {goal}"
            if missed
            else f"it was at {goal} {_how_soon(ratio, _digits(ratio))}{unit}"
        )
        return Verdict(f"{_TOO_LITTLE} from {seeds}: {seen}. Run {USUAL_SEEDS} or more seeds of each arm.")
    estimate = _estimate(ratio, theirs, ours)
    ends = (estimate.low, estimate.high) if ratio >= 1 else (1 / estimate.high, 1 / estimate.low)
    digits = 2 if ends[1] - ends[0] < 0.3 else _digits(ratio, *ends)
    figures = f"{_how_soon(ratio, digits)} ({ends[0]:.{digits}f}-{ends[1]:.{digits}f}, {seeds}){unit}"
    # A seed that never arrived counts as if it had at its end, which can only flatter the arm.
    if missed and estimate.high < 1:
        return Verdict(f"is at {goal} at least {figures}: {shortfall} did not reach it.", estimate, True)
    if missed:
        return Verdict(
            f"{_TOO_LITTLE}: {shortfall} did not reach {goal}, so it is at best {figures}. Train those for longer, or "
            "name a lower score with --target.",
            estimate,
        )
    if estimate.low > 1 or estimate.high < 1:
        return Verdict(f"reached {goal} {figures}.", estimate, True)
    size = max(ratio, 1 / ratio, _SMALLEST_OF_INTEREST)
    enough = max(_seeds_to_tell(size, theirs, ours), min(len(theirs), len(ours)) + 1)
    return Verdict(
        f"{_TOO_LITTLE}: {figures} is within the seeds' spread. About {enough} seeds of each arm would show a "
        f"difference of {size:.{digits}f}x.",
        estimate,
    )


def _relative_variance(arrivals: Sequence[_Arrival]) -> float:
    """Of one seed. Seeds that agree more closely than the validations can show do so by chance."""
    costs, floor = [each.cost for each in arrivals], statistics.fmean(each.blur**2 for each in arrivals)
    return max(statistics.variance(costs), floor) / statistics.fmean(costs) ** 2


def _estimate(ratio: float, *samples: Sequence[_Arrival]) -> Estimate:
    """Welch's interval for the logarithm of the ratio."""
    variances = [_relative_variance(each) / len(each) for each in samples]
    freedom = sum(variances) ** 2 / sum(v**2 / (len(each) - 1) for v, each in zip(variances, samples, strict=True))
    width = math.exp(stdtrit(freedom, 0.975) * math.sqrt(sum(variances)))
    return Estimate(ratio, ratio / width, ratio * width)


def _seeds_to_tell(size: float, *samples: Sequence[_Arrival]) -> int:
    """With which a true ratio of ``size`` would be found four times in five."""
    variance, seeds = sum(map(_relative_variance, samples)), 2
    while (stdtrit(2 * seeds - 2, 0.975) + stdtrit(2 * seeds - 2, 0.8)) * math.sqrt(variance / seeds) > math.log(size):
        seeds += 1
    return seeds


def _how_soon(ratio: float, digits: int) -> str:
    return f"{max(ratio, 1 / ratio):.{digits}f}x {'sooner' if ratio >= 1 else 'later'}"


def _digits(*ratios: float) -> int:
    """One decimal, unless that would hide on which side of 1 a ratio lies, or that it is above 0."""
    return 2 if any(each < 0.05 or abs(each - 1) < 0.06 for each in ratios) else 1


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
