"""What becomes of a checkpoint's place in a training set that has changed size since."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from verl_ext.errors import ExtError
from verl_ext.plugin.checkpoint.resume import step_of


def rows_read(checkpoint: Path) -> int:
    """In the pass over the data that was under way."""
    import torch

    path = checkpoint / "data.pt"
    try:
        return _samples_yielded(torch.load(path, weights_only=False)) if path.exists() else 0
    except Exception as error:  # a cut pickle can raise anything
        raise ExtError(
            f"{path} can't be read ({type(error).__name__}). Move it away to begin a new pass over the data."
        ) from error


def _samples_yielded(state: Any) -> int:
    """Its depth depends on the number of the loader's workers."""
    if not isinstance(state, Mapping):
        return 0
    return state.get("samples_yielded") or max(map(_samples_yielded, state.values()), default=0)


def require_steps_left(config: DictConfig, checkpoint: Path, rows: int) -> None:
    """verl counts epochs from the step and today's rows, so it would load the models and end as if it were done."""
    trainer, step, batch_size = config.trainer, step_of(checkpoint), config.data.train_batch_size
    steps, is_done = rows // batch_size * trainer.total_epochs, step >= (trainer.total_training_steps or step + 1)
    if step > steps and not is_done:
        remedy = f"Raise trainer.total_epochs above {step // (rows // batch_size)}" if steps else "Give it more rows"
        raise ExtError(
            f"{checkpoint} is at step {step:,}, but trainer.total_epochs={trainer.total_epochs} over a training set of "
            f"{rows:,} rows ends at step {steps:,}, so nothing would be trained. {remedy}."
        )


def describe_new_pass(read: int, rows: int) -> str:
    return (
        f"The checkpoint had read {read:,} rows of its epoch, and the training set now has {rows:,}, so a new pass "
        "over the data begins."
    )
