"""Saves and restores the plugin's state with verl's checkpoints."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig

from verl_ext.core.prompts.results import Results
from verl_ext.core.records import Prompt, Rollout
from verl_ext.core.step import TrainingStep
from verl_ext.io.memory_file import MEMORY, read_results, read_seed, write_results
from verl_ext.plugin import transfer
from verl_ext.plugin.checkpoint.columns import columns_of, refit
from verl_ext.plugin.checkpoint.migrations import PROMPT, RESULTS
from verl_ext.plugin.checkpoint.resume import resume_folder
from verl_ext.plugin.checkpoint.snapshot import save_rows
from verl_ext.plugin.checkpoint.state_files import FOLDER, SNAPSHOT, SavedState, read_state, writing_state
from verl_ext.plugin.driver.prompts import to_prompt
from verl_ext.plugin.rows import to_rows

logger = logging.getLogger(__name__)

_PROMPTS = "verl_ext_prompts"
"""The partition where dataset rows wait while a snapshot is taken."""


class Checkpointer:
    """The index, jobs, controllers and RNGs go into a JSON file. Rows and prompts go into TransferQueue's snapshot,
    which the storage nodes write themselves: verl takes one in the async modes, and we take one in sync mode."""

    def __init__(self, config: DictConfig, tokenizer: Any, step: TrainingStep) -> None:
        """Reads the state to resume from, so that a bad one is refused before a model loads."""
        self._step = step
        self._root = Path(config.trainer.default_local_dir).absolute()
        self._verl_snapshots = config.trainer.v1.trainer_mode != "sync"
        self._tokenizer = hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()
        self._resume_folder = resume_folder(config)
        self._saved: SavedState | None = None
        if self._resume_folder is not None:
            units = config.transfer_queue.backend.SimpleStorage.num_data_storage_units
            self._saved = read_state(self._resume_folder, self._tokenizer, units)
        if "prompts" in step.parts:
            self._fill_memory()

    def _fill_memory(self) -> None:
        """From the checkpoint if that has a memory, and otherwise from ``ext.prompts.memory``."""
        memory, saved = self._step.memory, self._saved
        if saved and "prompts" in saved.state["parts"]:
            with saved.explaining_errors():
                state = saved.state["parts"].pop("prompts")
                results = Results(read_results(saved.path.parent / MEMORY))
                if len(results) != state["results"][RESULTS]:
                    raise ValueError(f"{MEMORY} has {len(results)} of its {state['results'][RESULTS]} prompts")
                memory.load_state_dict({**state, "results": results})
            print(f"verl_ext: the checkpoint remembers {len(results):,} prompts.", flush=True)
        elif memory.config.memory:
            memory.seed(read_seed(memory.config.memory), self._step.setup.group_size)
            print(f"verl_ext: {memory.config.memory} has results for {len(memory.results):,} prompts.", flush=True)

    @contextmanager
    def saving(self, step: int, dataset: Any) -> Iterator[None]:
        """Around verl's own save, which ends by writing the marker that makes the checkpoint count."""
        prompts: dict[str, Any] = {}

        def park(value: Prompt | Results) -> dict[str, Any]:
            if isinstance(value, Results):
                return {RESULTS: len(value)}
            prompts[value.uid] = value.row
            return {PROMPT: value.uid}

        parts = json.loads(
            json.dumps({name: each.state_dict() for name, each in self._step.parts.items()}, default=park)
        )
        has_rows = bool(prompts or self._step.pool.rollouts)
        state = {
            "tokenizer": self._tokenizer,
            "snapshot": None if not has_rows else SNAPSHOT if self._verl_snapshots else f"{FOLDER}/{SNAPSHOT}",
            "prompts": list(prompts),
            "columns": columns_of(dataset) if prompts else None,
            "parts": parts,
        }
        if prompts:
            tq.kv_put(_PROMPTS, _PROMPTS, fields={"rows": {"rows": list(prompts.values())}}, tag={"step": step})
        with writing_state(self._root / f"global_step_{step}", state) as draft:
            if "prompts" in parts:
                write_results(draft / MEMORY, self._step.memory.results)
            if has_rows and not self._verl_snapshots:
                parked = [_PROMPTS] if prompts else []
                save_rows(draft / SNAPSHOT, {transfer.PARTITION: self._step.pool.keys(), _PROMPTS: parked})
        yield
        if prompts:
            tq.kv_clear(_PROMPTS, _PROMPTS)

    @contextmanager
    def loading(self, dataset: Any) -> Iterator[None]:
        """Around verl's own load."""
        yield
        if self._resume_folder is None:
            return
        if self._saved is None:
            logger.warning(
                f"verl_ext: {self._resume_folder} has no {FOLDER} folder. The pool starts empty, with no prefix jobs; "
                "the dataset goes on where the checkpoint left it."
            )
        else:
            self._restore(self._saved, dataset)
        self._saved = None
        self._delete_leftovers()

    def _restore(self, saved: SavedState, dataset: Any) -> None:
        """A part that is switched off now is left out, and one that was switched off then starts afresh."""
        step = self._step
        with saved.explaining_errors():
            if saved.snapshot is not None and not (self._verl_snapshots and saved.state["snapshot"] == SNAPSHOT):
                tq.load_checkpoint(saved.snapshot)
            prompts = refit(self._parked_prompts(saved.state["prompts"]), saved.state["columns"], dataset)
            text = json.dumps(saved.state["parts"])
            parts = json.loads(text, object_hook=lambda value: prompts.get(value[PROMPT]) if PROMPT in value else value)
            for name in parts.keys() & step.parts.keys():
                step.parts[name].load_state_dict(parts[name])
            if lost := set(step.pool.keys()) - transfer.tags_by_key().keys():
                raise ValueError(f"{len(lost)} pooled rows are not in {saved.snapshot}")
            _count_tokens([each for each in step.pool.rollouts if not each.tokens])
        print(
            f"verl_ext: resumed from {saved.path}, with {len(step.pool.keys())} pooled rows and "
            f"{len(step.scheduler.waiting)} waiting prefix jobs.",
            flush=True,
        )

    def _parked_prompts(self, uids: list[str]) -> dict[str, Prompt]:
        if not uids:
            return {}
        (parked,) = to_rows(tq.kv_batch_get(_PROMPTS, _PROMPTS))
        tq.kv_clear(_PROMPTS, _PROMPTS)
        prompts = (to_prompt(row, self._step.setup.group_size) for row in parked["rows"]["rows"])
        return dict(zip(uids, prompts, strict=True))

    def _delete_leftovers(self) -> None:
        """A snapshot is taken before its step's rows are deleted. Sync mode also takes up no unfinished prompts."""
        tags = transfer.tags_by_key()
        live = {key for key, tag in tags.items() if tag.get("is_prompt")} if self._verl_snapshots else set()
        pooled = set(self._step.pool.keys())
        transfer.clear(key for key in tags if key not in pooled and key.partition("_")[0] not in live)


def _count_tokens(rollouts: list[Rollout]) -> None:
    """Format 1 did not record them."""
    counts = iter(transfer.loss_tokens([key for each in rollouts for key in each.keys]))
    for each in rollouts:
        each.tokens = sum(next(counts) for _ in each.keys)
