"""Which of verl's validation metrics are a run's scores, and which validation is its best."""

import re
import statistics
from collections.abc import Collection, Mapping

SCORE = re.compile(r"val-core/(.+)/(?:acc|reward)/mean@\d+")
ROUNDING = 1e-6  # TensorBoard stores 32-bit floats


def scores(values: Mapping[str, float]) -> dict[str, float]:
    """benchmark -> score"""
    return {match[1]: value for name, value in values.items() if (match := SCORE.fullmatch(name))}


def mean_scores(by_step: Mapping[int, Mapping[str, float]], benchmarks: Collection[str]) -> dict[int, float]:
    """The mean at each step that has a score on every one of ``benchmarks``."""
    complete = {step: found for step, found in by_step.items() if benchmarks and found.keys() >= set(benchmarks)}
    return {step: statistics.fmean(found[name] for name in benchmarks) for step, found in complete.items()}


def best_step(points: Mapping[int, float]) -> int:
    """The earliest of the highest."""
    top = max(points.values())
    return min(step for step, score in points.items() if score >= top - ROUNDING * abs(top))
