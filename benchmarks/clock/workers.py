"""The paced training workers. They are charged for the rows that the trainer sends, as verl would split them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transfer_queue as tq
from omegaconf import DictConfig
from tensordict import TensorDict
from transfer_queue import KVBatchMeta

from clock.engine import Engine
from clock.hardware import Model
from clock.timeline import Timeline


class Workers:
    def __init__(self, config: DictConfig, model: Model, timeline: Timeline, wait: Callable[[float], None]) -> None:
        actor, self._timeline, self._wait = config.actor_rollout_ref.actor, timeline, wait
        megatron, gpus = actor.megatron, config.trainer.nnodes * config.trainer.n_gpus_per_node
        tensor = megatron.tensor_model_parallel_size * megatron.context_parallel_size
        pipeline = megatron.pipeline_model_parallel_size
        tokens = actor.ppo_max_token_len_per_gpu * megatron.context_parallel_size
        ranks = gpus // (tensor * pipeline)
        self._engine = Engine(model, tensor, pipeline, ranks, tokens, megatron.override_transformer_config)
        self._dispatch_info = {"actor": list(range(ranks))}
        self.totals: Counter[str] = Counter()
        """The tokens that were ``scored`` and ``trained``, and the seconds of ``scoring`` and of the ``update``."""

    def compute_log_prob(self, batch: KVBatchMeta) -> KVBatchMeta:
        with self._timeline.off_the_driver():
            self._spend("scoring", self._engine.score(self._by_rank(batch, "scored")))
            ids = tq.kv_batch_get(batch.keys, batch.partition_id, ["input_ids"])["input_ids"]
            ones = torch.nested.nested_tensor_from_jagged(torch.ones(len(ids.values())), ids.offsets())
            fields = TensorDict({"log_probs": -ones, "entropy": ones}, len(batch))
            return tq.kv_batch_put(batch.keys, batch.partition_id, fields)

    def update_actor(self, batch: KVBatchMeta) -> dict[str, Any]:
        with self._timeline.off_the_driver():
            settings, ranks = batch.extra_info, self._by_rank(batch, "trained")
            if settings["dataloader_kwargs"]["shuffle"]:
                raise ValueError("The clock takes mini-batches in order. Set actor_rollout_ref.actor.shuffle=false.")
            count = len(batch) // settings["mini_batch_size"]
            mini_batches = list(zip(*(_chunks(rows, count) for rows in ranks), strict=True))
            self._spend("update", self._engine.update(mini_batches * settings["epochs"]))
            return {"metrics": {"mfu": [0.0]}}

    def _spend(self, purpose: str, seconds: float) -> None:
        self.totals[purpose] += seconds
        self._wait(seconds)

    def _by_rank(self, batch: KVBatchMeta, purpose: str) -> list[Sequence[int]]:
        tags = tq.kv_list(batch.partition_id)[batch.partition_id]
        lengths = [int(tags[key]["seq_len"]) for key in batch.keys]
        self.totals[purpose] += sum(lengths)
        return _chunks(lengths, self._engine.ranks)


def _chunks(rows: Sequence[int], count: int) -> list[Sequence[int]]:
    size, rest = divmod(len(rows), count)
    if rest:
        raise ValueError(f"verl could not split {len(rows)} rows into {count} equal parts.")
    return [rows[start : start + size] for start in range(0, len(rows), size)]
