"""How an arm ended: whether it fell from its peak, and its last score beside the baseline's."""

import math
from statistics import fmean, variance

from verl_ext.commands.report import curves
from verl_ext.commands.report.curves import Curve, Study
from verl_ext.commands.report.intervals import Seeds, half_width


def compare_endings(study: Study, name: str) -> tuple[str, float]:
    """A phrase with both last scores, and the arm's lead. That is 0 unless it is more than chance would give."""
    both = [[seed for seed in study.seeds[arm] if not seed.is_short] for arm in (name, study.baseline)]
    scores = [[seed.points[max(seed.points)] for seed in seeds] for seeds in both]
    noises = [fmean(curves.noise(seed.points) for seed in seeds) for seeds in both]
    steps = [max(max(seed.points) for seed in seeds) for seeds in both]
    means, shown = list(map(fmean, scores)), []
    for seeds, mean, step in zip(both, means, steps, strict=True):
        crashed = sum(curves.crashes(seed.run[max(seed.points)], study.benchmarks) or 0 for seed in seeds)
        crashes = f" with {crashed:,.0f} crashed episode{'s' * (crashed > 1)}" * bool(crashed)
        shown.append(f"{study.show(mean)}{f' at step {step}' * (steps[0] != steps[1])}{crashes}")
    gap, phrase = means[0] - means[1], f"at {shown[0]}, and the baseline at {shown[1]}"
    scale, form = (100, ".1f") if study.percent else (1, ".3g")
    if min(map(len, scores)) > 1:
        margin = half_width(
            [Seeds(max(variance(each), n**2), len(each)) for each, n in zip(scores, noises, strict=True)]
        )
        basis = f"{scale * (abs(gap) - margin):{form}}-{scale * (abs(gap) + margin):{form}}"
    else:  # only the validations' noise is known, and seeds differ by more
        margin, basis = max(3 * math.hypot(*noises), 0.1 * max(map(abs, means))), "from 1 seed"
    if abs(gap) <= margin or study.show(means[0]) == study.show(means[1]):
        return f"ended {phrase}", 0
    size = f"{scale * abs(gap):{form}}{' points' * study.percent} {'higher' if gap > 0 else 'lower'}"
    return f"ended {size} ({basis}): {phrase}", gap


def describe_fall(study: Study, name: str) -> str | None:
    seeds = study.seeds[name]
    if not (fallen := [seed.points for seed in seeds if _has_fallen(seed.points)]):
        return None
    top = study.show(fmean(max(points.values()) for points in fallen))
    last = study.show(fmean(points[max(points)] for points in fallen))
    return f"fell from {top} to {last}" + f" in {len(fallen)} of its {len(seeds)} seeds" * (len(seeds) > 1)


def _has_fallen(points: Curve) -> bool:
    """By more than its noise, and by a quarter of its gain or a tenth of its score."""
    if len(points) < curves.FEWEST_VALIDATIONS:
        return False
    peak, first, last = max(curves.smooth(points).values()), points[min(points)], points[max(points)]
    least = min((peak - first) / 4, abs(peak) / 10) if peak > first else abs(peak) / 10
    return peak - last > max(4 * curves.noise(points), least)
