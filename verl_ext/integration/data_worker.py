"""The driver's side of replay: decides which rows an update trains on, and which stay stored afterwards."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from verl.utils.seqlen_balancing import calculate_workload

from verl_ext.config import ExtConfig
from verl_ext.integration import storage
from verl_ext.integration.audit import FirstAppearances
from verl_ext.integration.episodes import Episode
from verl_ext.integration.loss import REPLAYED_UIDS
from verl_ext.replay.layout import Grid, arrange
from verl_ext.replay.pool import Rollout, RolloutPool

logger = logging.getLogger(__name__)

ZERO_ADVANTAGE = 1e-8
_GROUP_RELATIVE = ("grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized", "opo", "gpg")
_LOSS_FIELDS = {"advantages", "old_log_probs", "ref_log_prob", "rollout_is_weights", "routed_experts"}


class DataWorker:
    """A pooled row is the fresh row itself, left in TransferQueue, so nothing about it can change or be lost."""

    def __init__(self, ext: ExtConfig, config: DictConfig, eos_token_id: int) -> None:
        self.ext = ext
        self.pool = RolloutPool(ext.replay, ext.seed)
        self._eos_token_id = eos_token_id
        self._audit = FirstAppearances() if ext.audit else None
        self._scores_decide = (
            config.algorithm.adv_estimator in _GROUP_RELATIVE
            and not config.algorithm.use_kl_in_reward
            and config.actor_rollout_ref.rollout.n > 1
        )
        self._step = 0
        self._newcomers: list[Rollout] = []
        self._counts: Counter[str] = Counter()

    def begin_step(self, step: int) -> None:
        self._step, self._newcomers, self._counts = step, [], Counter()
        storage.clear(self.pool.expire(step))

    @contextmanager
    def update(
        self, batch: KVBatchMeta, episodes: Sequence[Episode], grid: Grid
    ) -> Iterator[tuple[KVBatchMeta, dict[str, Any]]]:
        """The rows to train on in place of ``batch``, and the settings that the workers need for them."""
        advantages = _advantage_sums(episodes)
        with_signal = self._with_signal(episodes, advantages)
        drawn = self._draw(len(with_signal), batch) if self.ext.replay.enable else []
        if self.ext.replay.enable:
            self._newcomers += with_signal
        settings = {}
        if self._audit:
            self._audit.note(with_signal if self.ext.replay.enable else [], self.pool.rollouts + self._newcomers)
            settings = self._audit.settings(drawn, self._step, self.ext.replay.tau_max)

        fresh = _costs(with_signal if self.ext.skip_zero_advantage else episodes)
        fresh = {key: cost for key, cost in fresh.items() if advantages[key][1]}
        replayed = _costs(drawn)
        self._counts.update(fresh=len(fresh), replayed=len(replayed), skipped=len(advantages) - len(fresh))
        if not replayed and len(fresh) == len(advantages):
            self._counts["padding"] += len(batch) - len(fresh)
            yield batch, settings
            return

        places = arrange(fresh, replayed, grid)
        padding = storage.put_padding(places.count(None), like=episodes[0].keys[0], eos_token_id=self._eos_token_id)
        self._counts["padding"] += len(padding)
        spare = iter(padding)
        keys = [key or next(spare) for key in places]
        settings |= {
            "mini_batch_size": len(keys) // grid.mini_batches,
            "global_batch_size": max(len(fresh) + len(replayed), 1) / grid.mini_batches,  # the seq-mean denominator
            "dataloader_kwargs": {"shuffle": False},  # a shuffle would undo the even spread
            REPLAYED_UIDS: frozenset(storage.split_key(key)[0] for key in replayed),
        }
        yield KVBatchMeta(keys, [{} for _ in keys], batch.partition_id, batch.fields, batch.extra_info), settings
        storage.clear(padding)

    def _with_signal(self, episodes: Sequence[Episode], advantages: dict[str, tuple[float, int]]) -> list[Rollout]:
        scores = defaultdict(set)
        for episode in episodes:
            scores[episode.uid].add(episode.score)
        rollouts = []
        for episode in episodes:
            # Equal scores of 0.9 give GRPO an advantage of 0.05 from rounding alone, and the only survivor of a
            # group gets its raw score. Neither is signal.
            if not math.isfinite(episode.score) or (self._scores_decide and len(scores[episode.uid]) == 1):
                continue
            lengths = {key: n for key, n in zip(episode.keys, episode.lengths, strict=True) if advantages[key][1]}
            tokens = sum(advantages[key][1] for key in lengths)
            advantage = sum(advantages[key][0] for key in lengths) / max(tokens, 1)
            if ZERO_ADVANTAGE < advantage < math.inf:
                rollouts.append(Rollout(list(lengths), list(lengths.values()), advantage, episode.born, nbytes=0))
        return rollouts

    def _draw(self, fresh_with_signal: int, batch: KVBatchMeta) -> list[Rollout]:
        drawn = self.pool.draw(fresh_with_signal)
        keys = [key for rollout in drawn for key in rollout.keys]
        if not keys:
            return []
        # TransferQueue drops a missing row with a warning, and a field that one row lacks without one.
        stored = storage.describe(keys)
        if stored.size != len(keys):
            raise RuntimeError(f"TransferQueue has lost {len(keys) - stored.size} rows of the replay pool.")
        if missing := _LOSS_FIELDS.intersection(batch.fields).difference(stored.field_names):
            logger.warning(f"verl_ext: pooled rows lack {sorted(missing)}, which the loss now uses. Emptying the pool.")
            storage.clear(self.pool.evict_all())
            return []
        return drawn

    def end_step(self, fresh_keys: Sequence[str]) -> list[str]:
        """Admit the step's rollouts. Returns the keys to delete once verl has logged the step."""
        keys = [key for rollout in self._newcomers for key in rollout.keys]
        sizes = dict(zip(keys, storage.tensor_bytes(keys), strict=True))
        for rollout in self._newcomers:
            rollout.nbytes = sum(sizes[key] for key in rollout.keys)
        return [key for key in fresh_keys if key not in sizes] + self.pool.admit(self._newcomers)

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {f"ext/rows/{name}": count for name, count in self._counts.items()}
        if self.ext.replay.enable:
            metrics.update({f"ext/replay/{name}": value for name, value in self.pool.metrics().items()})
        return metrics


def _advantage_sums(episodes: Sequence[Episode]) -> dict[str, tuple[float, int]]:
    """For each row, the sum of |A| over the tokens that have a loss, and their number."""
    keys = [key for episode in episodes for key in episode.keys]
    live = (
        row["advantages"][row["response_mask"].bool()] for row in storage.read(keys, ["advantages", "response_mask"])
    )
    return {key: (float(values.double().abs().sum()), len(values)) for key, values in zip(keys, live, strict=True)}


def _costs(episodes: Sequence[Episode] | Sequence[Rollout]) -> dict[str, int]:
    keys = [key for episode in episodes for key in episode.keys]
    lengths = torch.tensor([length for episode in episodes for length in episode.lengths], dtype=torch.int64)
    return dict(zip(keys, calculate_workload(lengths).tolist(), strict=True))
