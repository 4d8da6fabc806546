"""Removes a run's older checkpoints, going by what is on disk. It takes the place of verl's own rotation, which knows
only what its own process wrote, and removes whole folders."""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from omegaconf import DictConfig

from verl_ext.io.atomic import DRAFTS
from verl_ext.plugin.checkpoint.resume import checkpoints_in, latest_checkpoint, step_of
from verl_ext.plugin.checkpoint.run_record import RECORD, RunRecord, best_checkpoint, read_record
from verl_ext.plugin.checkpoint.state_files import FOLDER, SNAPSHOT

MODELS = ("actor", "critic")
_TRAINING_STATE = re.compile(r"\w+/((optim|extra_state)_world_size_\d+_rank_\d+\.pt$|(optimizer|extra)/dist_ckpt/)")
_WEIGHTS = re.compile(
    r"\w+/(model_world_size_\d+_rank_\d+\.pt$|(model/)?huggingface/|model/dist_ckpt/"
    r"|(fsdp_config|lora_train_meta|ckpt_contents|transformer_config)\.json$)"
)


def limits_of(trainer: DictConfig) -> dict[str, int]:
    """How many of each model's folders to keep, as verl reads it. A model without a limit is left out."""
    limits = {
        model: 1 if trainer.get("remove_previous_ckpt_in_save") else trainer.get(f"max_{model}_ckpt_to_keep")
        for model in MODELS
    }
    return {model: limit for model, limit in limits.items() if isinstance(limit, int) and limit > 0}


def model_files(checkpoint: Path) -> dict[str, int]:
    """Each file in the models' folders, and when it was written. No link to a folder is followed."""
    tops = [checkpoint / model for model in MODELS if not (checkpoint / model).is_symlink()]
    paths = [Path(folder, name) for top in tops for folder, _, names in os.walk(top) for name in names]
    return {path.relative_to(checkpoint).as_posix(): path.lstat().st_mtime_ns for path in paths}


def rotate(root: Path, run: str, limits: Mapping[str, int]) -> None:
    """Keep the newest whole checkpoints of ``run``, and the weights of its best.

    A checkpoint is whole if verl's marker names it, or if the one that it names descends from it. Nothing from the
    marker's step on is touched. Nor is a folder without this run's record.
    """
    latest = latest_checkpoint(root) if limits else None
    newest = read_record(latest) if latest else None
    if latest is None or newest is None or newest.run != run or not (latest / "actor").is_dir():
        return
    older = {
        folder: record
        for folder in reversed(checkpoints_in(root))
        if step_of(folder) < step_of(latest) and not folder.is_symlink()
        if (record := read_record(folder)) and record.run == run
    }
    files = {folder: _verls_files(folder, record) for folder, record in older.items()}

    def whole(model: str) -> list[Path]:
        ancestors = (each for each in older if step_of(each) in newest.earlier_steps)
        return [each for each in ancestors if any(name.startswith(f"{model}/") for name in files[each])]

    best = best_checkpoint([latest, *whole("actor")])
    for model, limit in limits.items():
        kept = [each for each in whole(model) if not older[each].weights_only][: limit - 1]
        for folder in older.keys() - kept:
            unwanted = {name for name in files[folder] if name.startswith(f"{model}/")}
            if model == "actor":
                _mark(folder, older[folder], keeps_weights=folder == best)
                _remove_state(folder)
                unwanted = set(filter(_TRAINING_STATE.match, unwanted)) if folder == best else unwanted
            _remove(folder, unwanted)
    for folder, record in older.items():
        # The record goes last, so that the next rotation finishes a removal that was cut short.
        if "actor" in limits and not _verls_files(folder, record) and not (folder / FOLDER).exists():
            with contextlib.suppress(OSError):
                for path in (*folder.glob(DRAFTS), folder / "data.pt", folder / RECORD):
                    path.unlink(missing_ok=True)
                folder.rmdir()


def _verls_files(checkpoint: Path, record: RunRecord) -> set[str]:
    """A save that was cut short, or made by an earlier release, has no list of them. Then their names must tell."""
    present = set(model_files(checkpoint))
    if record.files is None:
        return {name for name in present if _WEIGHTS.match(name) or _TRAINING_STATE.match(name)}
    # Weights that a user merged into verl's folder are no use without its config and tokenizer.
    merged = {os.path.dirname(name) for name in present - set(record.files) if "huggingface/model" in name}
    return {name for name in present.intersection(record.files) if os.path.dirname(name) not in merged}


def _mark(checkpoint: Path, record: RunRecord, keeps_weights: bool) -> None:
    """Before anything goes, so that what is left is taken neither for a whole checkpoint nor for the best."""
    marked = record.model_copy(update={"weights_only": True, "scores": record.scores if keeps_weights else {}})
    if marked != record:
        with contextlib.suppress(OSError):  # a full disk must not stop the removal that makes room
            marked.write(checkpoint)


def _remove_state(checkpoint: Path) -> None:
    """The pool is no use without the optimizer, and can be large."""
    for name in (f"{FOLDER}.tmp", SNAPSHOT, FOLDER):
        shutil.rmtree(checkpoint / name, ignore_errors=True)


def _remove(checkpoint: Path, names: set[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            (checkpoint / name).unlink()
    for model in {name.partition("/")[0] for name in names}:
        for folder, _, _ in os.walk(checkpoint / model, topdown=False):
            with contextlib.suppress(OSError):  # unless it is empty
                os.rmdir(folder)
