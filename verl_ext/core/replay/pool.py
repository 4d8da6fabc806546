"""The index of rollouts that may be trained on again."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np

from verl_ext.config import ReplayConfig
from verl_ext.core.records import Rollout

PRIORITY_FLOOR = 1e-6
EVICTION_CAUSES = ("age", "capacity", "bytes", "incompatible")
_BORN, _ROWS, _BYTES, _LOG_PRIORITY, _LAST_DRAWN = range(5)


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
        self._table = np.empty((5, 0))  # a column for each of them, so that no step loops over the pool in Python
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
        is_taken = self._table[_LAST_DRAWN] == self._step
        wanted = int(self.config.ratio * self._fresh + 0.5) - len(self._drawn)
        wanted = min(wanted, len(self.rollouts) - int(np.count_nonzero(is_taken)))
        if not wanted:
            return []
        # Each rollout waits an exponential time whose rate is its priority. The first k to arrive are k successive
        # draws without replacement.
        waits = np.log(self._rng.standard_exponential(len(self.rollouts))) - self._table[_LOG_PRIORITY]
        waits[is_taken] = np.inf
        chosen = np.argpartition(waits, wanted - 1)[:wanted]
        self._table[_LAST_DRAWN, chosen] = self._step
        drawn = [self.rollouts[index] for index in chosen[np.argsort(waits[chosen])].tolist()]
        for rollout in drawn:
            rollout.uses += 1
        self._drawn += drawn
        return drawn

    def admit(self, rollouts: Iterable[Rollout]) -> list[str]:
        self._add(list(rollouts))
        return self._enforce_limits()

    def _add(self, rollouts: list[Rollout]) -> None:
        columns = np.empty((5, len(rollouts)))
        columns[_BORN] = [rollout.born for rollout in rollouts]
        columns[_ROWS] = [len(rollout.keys) for rollout in rollouts]
        columns[_BYTES] = [rollout.nbytes for rollout in rollouts]
        advantages = np.array([rollout.advantage for rollout in rollouts])  # a weight belongs to the loss alone
        columns[_LOG_PRIORITY] = self.config.priority_exponent * np.log(advantages + PRIORITY_FLOOR)
        columns[_LAST_DRAWN] = -1
        # Async rollouts arrive out of order. Only the end of the pool that they overlap needs sorting.
        start = np.searchsorted(self._table[_BORN], columns[_BORN].min(initial=np.inf), side="right")
        tail, rollouts = np.hstack([self._table[:, start:], columns]), self.rollouts[start:] + rollouts
        order = np.argsort(tail[_BORN], kind="stable")
        self._table = np.hstack([self._table[:, :start], tail[:, order]])
        self.rollouts[start:] = [rollouts[index] for index in order.tolist()]

    def evict_all(self) -> list[str]:
        """Empty the pool, for when its rows lack something that the loss now needs."""
        return self._evict_oldest(len(self.rollouts), "incompatible")

    def _enforce_limits(self) -> list[str]:
        keys = []
        if self.config.tau_max is not None:
            too_old = np.searchsorted(self._table[_BORN], self._step - self.config.tau_max)
            keys += self._evict_oldest(int(too_old), "age")
        keys += self._evict_oldest(_excess(self._table[_ROWS], self.config.capacity), "capacity")
        if self.config.max_bytes is not None:
            keys += self._evict_oldest(_excess(self._table[_BYTES], self.config.max_bytes), "bytes")
        return keys

    def _evict_oldest(self, count: int, cause: str) -> list[str]:
        keys = [key for rollout in self.rollouts[:count] for key in rollout.keys]
        del self.rollouts[:count]
        self._table = self._table[:, count:]
        self._evicted[cause] += len(keys)
        return keys

    def metrics(self) -> dict[str, float]:
        """The pool as it stands, and what has happened to it since ``expire``."""
        metrics: dict[str, float] = {
            "pool_rows": int(self._table[_ROWS].sum()),
            "pool_bytes": int(self._table[_BYTES].sum()),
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
        self.rollouts, self._table = [], self._table[:, :0]
        self._add([Rollout(**each) for each in state["rollouts"]])


def most_rows(config: ReplayConfig, rows_per_step: float) -> float:
    """How many rows the pool holds as a step ends, once it has filled."""
    return min(config.capacity, rows_per_step * (config.tau_max + 1) if config.tau_max else math.inf)


def _excess(sizes: np.ndarray, limit: int) -> int:
    """How many items must leave the front of ``sizes`` for the rest to total at most ``limit``."""
    over = sizes.sum() - limit
    return int(np.searchsorted(sizes.cumsum(), over)) + 1 if over > 0 else 0
