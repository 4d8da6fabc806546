"""Leaves most of a group out of the update, and weighs the rest so that the expected gradient stays."""

import math
from collections.abc import Sequence

import numpy as np


def thin(scores: Sequence[float], ratio: float, rng: np.random.Generator) -> list[float]:
    """A weight for the advantage of each rollout of a group. 0 leaves it out.

    The group's mean score divides it into two sides. The smaller side stays. Of the larger, ``ratio`` times as many
    stay, drawn uniformly, and stand in for the rest. Every weight is 1 on average, so the group's summed gradient is
    unbiased. With one pass out of 8 and a ratio of 1, the pass has weight 1, one failure 7, and the others 0.
    """
    mean = sum(scores) / len(scores)
    above = [index for index, score in enumerate(scores) if score > mean]
    rest = [index for index, score in enumerate(scores) if not score > mean]
    minority, majority = sorted((above, rest), key=len)
    kept = math.ceil(round(ratio * len(minority), 9))
    weights = [1.0] * len(scores)
    if 0 < kept < len(majority):
        for place, index in enumerate(rng.permutation(majority)):
            weights[index] = len(majority) / kept if place < kept else 0.0
    return weights


def one_for_all(size: int, rng: np.random.Generator) -> list[float]:
    """Weights that keep one rollout of a group, drawn uniformly. Each is 1 on average."""
    kept = rng.integers(size)
    return [float(size * (index == kept)) for index in range(size)]
