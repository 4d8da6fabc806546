"""The file in each checkpoint that says which run wrote it, and with which settings."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from verl_ext.core.scores import best_step, mean_scores
from verl_ext.io.atomic import write_atomically

RECORD = "verl_ext_run.json"


class RunRecord(BaseModel):
    run: str
    """A random name, which a run keeps for as long as it resumes from its own latest checkpoint."""
    earlier_steps: list[int]
    """The checkpoints in the same folder from which this one descends."""
    slurm_job: str | None
    """The Slurm job that wrote it, if scripts/slurm.sh launched the run."""
    settings: dict[str, Any]
    validation_due: bool = False
    """The step is one that verl validates, and that validation has not finished."""
    scores: dict[str, float] = {}
    """Each benchmark's, in that validation."""
    origin: str | None = None
    """The run's id in W&B. Unlike ``run``, it outlasts a resume with changed settings."""
    rows: int | None = None
    """Of the training set."""
    files: list[str] | None = None
    """What verl wrote into the models' folders, once it has finished."""
    weights_only: bool = False
    """Rotation has removed the optimizer and the plugin's state."""

    def write(self, checkpoint: Path) -> None:
        checkpoint.mkdir(parents=True, exist_ok=True)
        write_atomically(checkpoint / RECORD, [self.model_dump_json(indent=1)])


def read_record(checkpoint: Path) -> RunRecord | None:
    """None if it is missing or damaged. Training does not depend on it."""
    try:
        return RunRecord.model_validate_json((checkpoint / RECORD).read_bytes())
    except (OSError, ValueError):
        return None


def best_checkpoint(checkpoints: Iterable[Path]) -> Path | None:
    """By the rule of ``verl-ext report``. None if none was validated."""
    by_step = {int(each.name.rpartition("_")[2]): each for each in checkpoints}
    found = {step: record.scores for step, each in by_step.items() if (record := read_record(each))}
    points = mean_scores(found, {name for each in found.values() for name in each})
    return by_step[best_step(points)] if points else None
