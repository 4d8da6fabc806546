"""The index of rollouts that may be trained on again."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from verl_ext.config import ReplayConfig

PRIORITY_FLOOR = 1e-6
EVICTION_CAUSES = ("age", "capacity", "bytes", "incompatible")


@dataclass(slots=True)
class Rollout:
    """One episode. It has several rows if its agent loop has several outputs, and they stay together."""

    keys: list[str]
    lengths: list[int]
    advantage: float
    """Mean magnitude over the tokens that have a loss."""
    born: int
    """The training step whose weights began to generate it."""
    nbytes: int
    uses: int = 0
    last_used: int = -1


class RolloutPool:
    """Keys, priorities and birth steps of past rollouts. The rows themselves are stored elsewhere.

    A step calls ``expire``, then ``draw`` once for each update, then ``admit``. Methods that evict return the keys
    whose rows the caller may now delete.

    Invariant: after ``expire(step)`` no rollout is older than ``tau_max``, and the pool is within both caps.
    With ``tau_max=2``, a rollout born in step 5 is admitted at its end, can be drawn in steps 6 and 7, and is
    evicted as step 8 begins.
    """

    def __init__(self, config: ReplayConfig, seed: int) -> None:
        self.config = config
        self.rollouts: list[Rollout] = []  # oldest first
        self._rng = np.random.default_rng([seed, 0])
        self._step = 0
        self._drawn: list[Rollout] = []
        self._fresh = 0
        self._evicted: Counter[str] = Counter()

    def keys(self) -> list[str]:
        return [key for rollout in self.rollouts for key in rollout.keys]

    def expire(self, step: int) -> list[str]:
        """Begin ``step``."""
        self._step = step
        self._drawn, self._fresh, self._evicted = [], 0, Counter()
        return self._enforce_limits()

    def draw(self, fresh_with_signal: int) -> list[Rollout]:
        """Choose rollouts for one update. None is drawn twice in a step."""
        self._fresh += fresh_with_signal
        if self._step <= self.config.warmup_steps:
            return []
        candidates = [rollout for rollout in self.rollouts if rollout.last_used != self._step]
        wanted = int(self.config.ratio * self._fresh + 0.5) - len(self._drawn)
        # The top k of log-priority plus Gumbel noise is k successive draws without replacement.
        advantages = np.array([rollout.advantage for rollout in candidates])
        scores = self.config.priority_exponent * np.log(advantages + PRIORITY_FLOOR)
        scores += self._rng.gumbel(size=len(candidates))
        drawn = [candidates[index] for index in np.argsort(-scores)[:wanted]]
        for rollout in drawn:
            rollout.uses += 1
            rollout.last_used = self._step
        self._drawn += drawn
        return drawn

    def admit(self, rollouts: Iterable[Rollout]) -> list[str]:
        self.rollouts.extend(rollouts)
        self.rollouts.sort(key=lambda rollout: rollout.born)  # async rollouts arrive out of order
        return self._enforce_limits()

    def evict_all(self) -> list[str]:
        """Empty the pool, for when its rows lack something that the loss now needs."""
        return self._evict_oldest(len(self.rollouts), "incompatible")

    def _enforce_limits(self) -> list[str]:
        keys = []
        if self.config.tau_max is not None:
            oldest = self._step - self.config.tau_max
            keys += self._evict_oldest(sum(rollout.born < oldest for rollout in self.rollouts), "age")
        rows = [len(rollout.keys) for rollout in self.rollouts]
        keys += self._evict_oldest(_excess(rows, self.config.capacity), "capacity")
        if self.config.max_bytes is not None:
            sizes = [rollout.nbytes for rollout in self.rollouts]
            keys += self._evict_oldest(_excess(sizes, self.config.max_bytes), "bytes")
        return keys

    def _evict_oldest(self, count: int, cause: str) -> list[str]:
        keys = [key for rollout in self.rollouts[:count] for key in rollout.keys]
        del self.rollouts[:count]
        self._evicted[cause] += len(keys)
        return keys

    def metrics(self) -> dict[str, float]:
        """The pool as it stands, and what has happened to it since ``expire``."""
        metrics: dict[str, float] = {
            "pool_rows": sum(len(rollout.keys) for rollout in self.rollouts),
            "pool_bytes": sum(rollout.nbytes for rollout in self.rollouts),
            "drawn": len(self._drawn),
            **{f"evicted/{cause}": self._evicted[cause] for cause in EVICTION_CAUSES},
        }
        if self._fresh:
            metrics["realised_ratio"] = len(self._drawn) / self._fresh
        if self._drawn:
            ages = [self._step - rollout.born for rollout in self._drawn]
            metrics["age_mean"] = sum(ages) / len(ages)
            metrics["age_max"] = max(ages)
            metrics["reuse_mean"] = sum(rollout.uses for rollout in self._drawn) / len(self._drawn)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state, "rollouts": [asdict(rollout) for rollout in self.rollouts]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        self.rollouts = [Rollout(**fields) for fields in state["rollouts"]]


def _excess(sizes: list[int], limit: int) -> int:
    """How many items must leave the front of ``sizes`` for the rest to total at most ``limit``."""
    total, count = sum(sizes), 0
    while total > limit:
        total -= sizes[count]
        count += 1
    return count
