"""Restores a checkpoint's plugin state into a real TransferQueue, without a model, and writes down what it got."""

import json
import sys
from pathlib import Path

import ray
import transfer_queue as tq

from harness.settings import ROLLOUT, compose_config
from verl_ext.commands.demo.model import byte_tokenizer
from verl_ext.core.step import TrainingStep
from verl_ext.plugin import transfer
from verl_ext.plugin.checkpoint.checkpointer import Checkpointer
from verl_ext.plugin.checks.preflight import step_setup
from verl_ext.plugin.driver.prompts import next_batch, with_prefixes
from verl_ext.plugin.driver.queue_store import QueueStore
from verl_ext.plugin.rows import to_rows
from verl_ext.plugin.settings import read_ext

COLUMNS = ["data_source", "prompt", "reward_model", "extra_info", "raw_prompt", "dummy_tensor", "index"]
COLUMNS += ["tools_kwargs", "interaction_kwargs"]


def main(checkpoint):
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}"]
    config = compose_config("+ext=both", "ext.replay.warmup_steps=0", f"{ROLLOUT}.n=8", *resume)
    ray.init(address="local", num_cpus=4, include_dashboard=False)
    tq.init(config.transfer_queue)
    store = QueueStore(has_images=False)
    step = TrainingStep(read_ext(config), step_setup(config), store)
    with Checkpointer(config, byte_tokenizer(), step).loading([dict.fromkeys(COLUMNS)]):
        pass
    found = {name: part.state_dict() for name, part in step.parts.items()}
    found["stored_keys"] = sorted(transfer.tags_by_key())
    found["advantages"] = [total / tokens for total, tokens in store.advantages(step.pool.keys())]

    some_row = step.scheduler.waiting[0].prompt.row
    step.begin(3)
    batch = next_batch(step, 8, fetch=lambda: _batch([{**some_row, "uid": f"new{i}"} for i in range(8)]))
    sent = to_rows(with_prefixes(batch, step.queue.flights, "single_turn_agent"))
    found["prefixes"] = [len(row["verl_ext"]["opening"]) for row in sent]

    found["can_train"] = []
    for fields in (["advantages"], ["advantages", "ref_log_prob"]):
        found["can_train"].append(store.can_train(step.pool.keys(), fields))
    (checkpoint / "restored.json").write_text(json.dumps(found, default=lambda prompt: prompt.uid))
    tq.close()


def _batch(rows):
    from verl.utils.dataset.rl_dataset import collate_fn
    from verl.utils.tensordict_utils import get_tensordict

    return get_tensordict(collate_fn(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
