"""Welch's 95% intervals for two arms' seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit


class Seeds(NamedTuple):
    variance: float
    """Of one of them."""
    size: int


def half_width(samples: Sequence[Seeds]) -> float:
    """Of the interval for the difference of two means."""
    variances = [each.variance / each.size for each in samples]
    if not any(variances):
        return 0.0
    freedom = sum(variances) ** 2 / sum(v**2 / (each.size - 1) for v, each in zip(variances, samples, strict=True))
    return stdtrit(freedom, 0.975) * math.sqrt(sum(variances))


def seeds_to_tell(difference: float, samples: Sequence[Seeds]) -> int:
    """With which a true ``difference`` would be found four times in five."""
    variance, seeds = sum(each.variance for each in samples), 2
    while (stdtrit(2 * seeds - 2, 0.975) + stdtrit(2 * seeds - 2, 0.8)) * math.sqrt(variance / seeds) > difference:
        seeds += 1
    return seeds
