"""Stands in for a cluster's models, so that the driver's side of a step can run at full size on a small machine."""

import itertools
import random
import time
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import ray
import torch
import transfer_queue as tq
from omegaconf import DictConfig
from tensordict import TensorDict
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils.dataset.rl_dataset import collate_fn
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from verl_ext.commands.demo.model import byte_tokenizer
from verl_ext.core.prefix.transcript import Trace
from verl_ext.plugin.rows import to_rows
from verl_ext.plugin.workers.agent_loop import COLUMN
from verl_ext.plugin.workers.grades import GRADE

GROUP, RANKS = 8, 8
PROMPT_TOKENS, RESPONSE_TOKENS = 200, (1800, 5800)
_GROUPS_AT_ONCE, _BATCHES_IN_AN_EPOCH = 64, 2


@ray.remote
class Generator:
    """Stores rows with the columns and types of verl's own. Half of its groups have no signal."""

    def __init__(self) -> None:
        tq.init()
        self._rng = random.Random(0)

    def store(self, uids: list[str], prefixes: list[int], step: int) -> None:
        tag = {"status": "success", "prompt_len": PROMPT_TOKENS, "global_steps": step}
        tag |= {"min_global_steps": step - 1, "max_global_steps": step - 1}
        for start in range(0, len(uids), _GROUPS_AT_ONCE):
            rows = []
            for uid, prefix in list(zip(uids, prefixes, strict=True))[start:][:_GROUPS_AT_ONCE]:
                passes = self._rng.choice([0, GROUP]) if self._rng.random() < 0.5 else self._rng.randint(1, GROUP - 1)
                rows += [self._row(uid, session, prefix, float(session < passes)) for session in range(GROUP)]
            tags = [{**tag, "response_len": len(row["responses"]), "seq_len": len(row["input_ids"])} for row in rows]
            keys = [f"{row['uid']}_{row['session_id']}_0" for row in rows]
            tq.kv_batch_put(keys, "train", fields=list_of_dict_to_tensordict(rows), tags=tags)
        tq.kv_batch_put(uids, "train", tags=[{"status": "finished"}] * len(uids))

    def _row(self, uid: str, session: int, prefix: int, score: float) -> dict[str, Any]:
        length = max(self._rng.randint(*RESPONSE_TOKENS), prefix + 1)
        ids, mask = torch.randint(150_000, (PROMPT_TOKENS + length,)), (torch.arange(length) >= prefix).long()
        scores = torch.zeros(length)
        scores[-1] = score
        trace = Trace([[PROMPT_TOKENS, len(ids)]], tokens_replayed=prefix, tokens_generated=length - prefix)
        return {
            **{"uid": uid, "session_id": session, "multi_modal_inputs": {}},
            **{"prompts": ids[:PROMPT_TOKENS], "responses": ids[PROMPT_TOKENS:], "input_ids": ids},
            **{"position_ids": torch.arange(len(ids)), "response_mask": mask, "loss_mask": mask},
            **{"rm_scores": scores, "log_probs": -torch.rand(len(ids))},
            **{name: -torch.rand(length) for name in ("rollout_log_probs", "old_log_probs", "entropy")},
            "extra_fields": {
                "reward_extra_info": {"acc": score},
                COLUMN: asdict(trace),
                GRADE: [score, length - prefix],
            },
        }


class Workers:
    """In place of verl's agent-loop manager."""

    agent_loop_workers = ()

    def __init__(self) -> None:
        self._generator = Generator.remote()

    def generate_sequences(self, batch: TensorDict) -> None:
        rows = to_rows(batch.exclude("global_steps"))
        prefixes = [len(row[COLUMN]["opening"]) // 4 if COLUMN in row else 0 for row in rows]
        ray.get(self._generator.store.remote([row["uid"] for row in rows], prefixes, batch["global_steps"]))


class ModellessTrainer(PPOTrainer):
    """verl's sampler, balancing and advantages run. The log-prob pass and the update return at once."""

    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        # The plugin decides these two as it makes the workers, and here are none.
        self._is_stock, self._reuses = True, self.ext.reuse_log_probs and not self.ext.replay.enable
        self.global_steps, self.total_training_steps = 0, 10**6
        self.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])
        self.actor_rollout_wg = SimpleNamespace(
            _dispatch_info={"actor": list(range(RANKS))}, update_actor=lambda batch: {"metrics": {"mfu": [0]}}
        )
        texts = (f"{number} " + "word " * PROMPT_TOKENS for number in itertools.count())
        rows = ({"raw_prompt": [{"role": "user", "content": text}], "extra_info": {}, "index": 0} for text in texts)
        size = config.data.train_batch_size
        self.train_dataloader = [collate_fn(list(itertools.islice(rows, size))) for _ in range(_BATCHES_IN_AN_EPOCH)]
        self.train_dataloader_it = None

    def _init_tokenizer(self) -> None:
        self.tokenizer, self.processor = byte_tokenizer(), None

    def fit(self, agent_loop_manager: Any) -> None:
        self.agent_loop_manager = agent_loop_manager

    def train_one_step(self) -> dict[str, float]:
        self.global_steps += 1
        metrics: dict[str, float] = {}
        self.timing_raw: dict[str, float] = {}
        released = self.step(metrics, self.timing_raw).keys
        start = time.perf_counter()
        tq.kv_clear(released, "train")
        return metrics | {"deletion_s": time.perf_counter() - start}

    def _compute_old_log_prob(self, batch: tq.KVBatchMeta, metrics: dict) -> tq.KVBatchMeta:
        return batch

    def on_sample_end(self) -> None:
        pass

    def on_step_end(self) -> None:
        pass
