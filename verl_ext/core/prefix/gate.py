"""Pauses a bucket once its groups are known to yield less signal for their cost than dataset prompts do."""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from verl_ext.core.price import UPDATE_PASSES
from verl_ext.core.records import Group, Work

PROBE_SHARE = 0.05
"""A paused bucket still gets this share of its jobs, so that it can open again."""
WINDOW_STEPS, ENOUGH_GROUPS, STANDARD_ERRORS = 10, 16, 2
GENERATION_SHARE = 0.5
"""Of a stock step's time. The rest is one forward pass for log-probs, and three for the update."""
_BEFORE_ANY_GROUP = 0.125


class Sample(NamedTuple):
    """One group."""

    step: int
    signal: float
    cost: float


def sample(step: int, group: Group, work: Work) -> Sample:
    """Only generated tokens teach, by p(1 - p) each. Prefix tokens cost as much as they do: the trainer takes a row
    whole, an agent executes its prefix, and a step waits for its longest rollout anyway.

    So where every row is trained on, 4 passes of 8 after a prefix of one half yield 0.125: a little more than an
    unprefixed group with 1 pass (0.109), and less than one with 2 (0.188).
    """
    generated = cost = 0.0
    for episode in group.episodes:
        if trace := episode.trace:
            passes = (episode.key in work.scored) + UPDATE_PASSES * (episode.key in work.trained)
            generated += trace.tokens_generated
            price = GENERATION_SHARE + (1 - GENERATION_SHARE) * passes / (1 + UPDATE_PASSES)
            cost += price * (trace.tokens_replayed + trace.tokens_generated)
    return Sample(step, group.count.rate * (1 - group.count.rate) * generated, cost)


class Yield:
    """Signal over cost, for the groups of the last ``WINDOW_STEPS`` steps, but at least the last ``ENOUGH_GROUPS``."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self.samples = deque(samples)
        self._estimate()

    def observe(self, step: int, samples: Iterable[Sample]) -> None:
        self.samples += samples
        while len(self.samples) > ENOUGH_GROUPS and self.samples[0].step <= step - WINDOW_STEPS:
            self.samples.popleft()
        self._estimate()

    def _estimate(self) -> None:
        count, cost = len(self.samples), sum(each.cost for each in self.samples)
        self.value = sum(each.signal for each in self.samples) / cost if cost else _BEFORE_ANY_GROUP
        self.error = math.inf
        if count >= ENOUGH_GROUPS and cost:
            squares = sum((each.signal - self.value * each.cost) ** 2 for each in self.samples)
            self.error = math.sqrt(squares * count / (count - 1)) / cost

    def admits(self, unprefixed: "Yield", rng: np.random.Generator) -> bool:
        margin = STANDARD_ERRORS * math.hypot(self.error, unprefixed.error)
        return self.value + margin >= unprefixed.value or rng.random() < PROBE_SHARE
