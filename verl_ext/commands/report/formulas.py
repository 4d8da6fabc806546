"""The formulas behind the tables."""

import math
from collections.abc import Sequence
from typing import NamedTuple


def pass_at_k(samples: int, passes: int, k: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold a pass. This estimate is unbiased."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def mean_with_interval(per_problem: Sequence[float]) -> tuple[float, float, float]:
    """Mean, and Wilson's 95% interval with one trial for each problem: a problem's samples are not independent."""
    n, z = len(per_problem), 1.96
    mean = sum(per_problem) / n
    centre = (mean + z**2 / (2 * n)) / (1 + z**2 / n)
    radius = z * math.sqrt(max(mean * (1 - mean), 0) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return mean, max(centre - radius, 0), min(centre + radius, 1)


class AesWeights(NamedTuple):
    """The defaults are O1-Pruner's (arXiv 2501.12570)."""

    length: float = 1
    gain: float = 3
    loss: float = 5


def aes(accuracy: float, length: float, base_accuracy: float, base_length: float, weights: AesWeights) -> float:
    """The accuracy-efficiency score: relative length saved, plus weighted relative accuracy gained."""
    saved, gained = (base_length - length) / base_length, (accuracy - base_accuracy) / base_accuracy
    return weights.length * saved + (weights.gain if gained >= 0 else weights.loss) * gained
