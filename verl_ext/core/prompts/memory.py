"""Spends rollouts on the prompts that are likely to give signal."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from verl_ext.config import PromptsConfig
from verl_ext.core.prompts.results import Result, Results
from verl_ext.core.records import Group, PromptKey

PRIOR = 0.25
"""Passes and failures credited to every prompt. Under 1, because most prompts are nearly always or never solved."""
COST_LIMIT = 2
"""A prompt's tokens count as at most this many times the mean, and at least its inverse."""
SPOT_CHECK = 4
"""A resting prompt is still sent on one turn in so many, at random, and then stands for that many in the metrics.

So they estimate the whole dataset's under today's policy, and a batch takes a few batches of turns even if all rest."""


class PromptMemory:
    """Each prompt's recent results, under its lasting key.

    ``admit`` is asked once whenever the dataloader gives a prompt out, which is the prompt's turn. ``observe`` takes in
    a step's groups. Invariant: no prompt sits out more than ``max_rest`` turns in a row. With the defaults, one of mean
    length that passes 1 time in 8 never rests, and one that fails two whole groups rests for a turn.
    """

    def __init__(self, config: PromptsConfig, seed: int = 0) -> None:
        self.config, self._seed = config, seed
        self.results = Results()
        self._mean_tokens = 0.0
        self.begin(0)

    def seed(self, entries: Iterable[tuple[PromptKey, Result]], group_size: int) -> None:
        """Start from another run's results. They describe another model, so they count as one group at most."""
        total = 0.0
        for key, (passes, failures, tokens, _) in entries:
            if passes + failures:
                scale = min(group_size / (passes + failures), 1)
                self.results[key], total = Result(passes * scale, failures * scale, tokens), total + tokens
        self._mean_tokens = total / max(len(self.results), 1)

    def begin(self, step: int) -> None:
        self._counts: Counter[str] = Counter()
        self._rng = np.random.default_rng([self._seed, 3, step])  # so a resume needs no state to draw alike

    def admit(self, key: PromptKey) -> int:
        """How many turns the prompt's group stands for: 0 if it sits this one out."""
        known, turns = self.results.get(key), 1
        if known:
            turns = SPOT_CHECK if known.rested < self._rest(known) else 1
            sits_out = turns > 1 and self._rng.integers(turns) > 0
            self.results[key] = known._replace(rested=known.rested + 1 if sits_out else 0)
            if sits_out:
                self._counts["rested"] += 1
                return 0
        self._counts["new"] += known is None
        return turns

    def _rest(self, known: Result) -> int:
        """A prompt that is worth ``rest_below`` rests for one turn, and one that is worth half of it, four."""
        cost = known.tokens / self._mean_tokens if known.tokens and self._mean_tokens else 1
        worth = _signal(known) / min(max(cost, 1 / COST_LIMIT), COST_LIMIT)
        return min(math.floor((self.config.rest_below / worth) ** 2), self.config.max_rest)

    def observe(self, groups: Sequence[Group]) -> None:
        """A prefixed group says nothing of its prompt alone, and nor does one in which an episode crashed."""
        lengths = []
        for group in groups:
            if (key := group.request.key) is None or group.request.bucket or not group.is_complete:
                continue
            size, passes, old = len(group.episodes), _passes(group), self.results.get(key) or Result(0, 0, 0)
            lengths.append(sum(episode.generated for episode in group.episodes) / size)
            kept = self.config.decay * (old.passes + old.failures) if old.tokens else 0
            tokens = (kept * old.tokens + size * lengths[-1]) / (kept + size)
            counts = self.config.decay * old.passes + passes, self.config.decay * old.failures + size - passes
            self.results[key] = Result(*counts, tokens)
        if lengths:
            mean = sum(lengths) / len(lengths)
            self._mean_tokens = 0.9 * (self._mean_tokens or mean) + 0.1 * mean

    def metrics(self) -> dict[str, float]:
        return {"known": len(self.results), "new": self._counts["new"], "rested": self._counts["rested"]}

    def state_dict(self) -> dict[str, Any]:
        return {"results": self.results, "mean_tokens": self._mean_tokens}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.results, self._mean_tokens = state["results"], state["mean_tokens"]


def _signal(known: Result) -> float:
    """The mean of p(1 - p) under a Beta posterior. It is a rollout's expected signal."""
    passes, failures = known.passes + PRIOR, known.failures + PRIOR
    return passes * failures / ((passes + failures) * (passes + failures + 1))


def _passes(group: Group) -> int:
    """Scores that differ give signal even under one verdict, as with a length penalty, so they stand in for it."""
    if group.count.has_signal or len({episode.score for episode in group.episodes}) == 1:
        return group.count.passes
    mean = sum(episode.score for episode in group.episodes) / len(group.episodes)
    above = sum(episode.score > mean for episode in group.episodes)
    minority = min(above, len(group.episodes) - above)
    return abs(group.count.passes - minority)
