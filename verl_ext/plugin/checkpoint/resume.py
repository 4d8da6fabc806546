"""Whether a run starts or resumes."""

import os
from pathlib import Path

from omegaconf import DictConfig

from verl_ext.errors import ExtError
from verl_ext.plugin.checkpoint.run_record import RECORD, read_record
from verl_ext.plugin.checkpoint.run_settings import differences, settings_of

MARKER = "latest_checkpointed_iteration.txt"
STOP_VARIABLE = "VERL_EXT_STOP_FILE"


def describe_start(config: DictConfig) -> str:
    """One line, to follow "This run"."""
    folder = resume_folder(config)
    if folder is None:
        return "only validates" if config.trainer.val_only else f"starts in {run_folder(config)}"
    if not folder.is_dir():
        return f"resumes from {folder}, which can't be found from here"
    record = read_record(folder)
    if record is None:
        return f"resumes from {folder}, whose settings can't be compared: it has no readable {RECORD}"
    if changes := differences(record.settings, settings_of(config)):
        return f"resumes from {folder}, with these settings changed: {', '.join(changes)}"
    return f"resumes from {folder}, with the same settings"


def run_folder(config: DictConfig) -> Path:
    return Path(config.trainer.default_local_dir).absolute()


def may_save(config: DictConfig) -> bool:
    """The launcher can ask for a save, whatever ``save_freq`` says."""
    return not config.trainer.val_only and (config.trainer.save_freq > 0 or STOP_VARIABLE in os.environ)


def resume_folder(config: DictConfig) -> Path | None:
    trainer = config.trainer
    if trainer.val_only:
        return None
    if trainer.resume_mode == "auto" or has_saved_before_requeue(config):
        return latest_checkpoint(run_folder(config))
    is_named = trainer.resume_mode == "resume_path" and trainer.resume_from_path
    return Path(trainer.resume_from_path).absolute() if is_named else None


def latest_checkpoint(root: Path) -> Path | None:
    """The one that verl's marker names. verl's own function for this prints, which would spoil ``check``'s table."""
    marker = root / MARKER
    if not os.path.exists(marker):
        return None
    try:
        folder = root / f"global_step_{int(marker.read_bytes())}"
    except (OSError, ValueError) as error:
        raise ExtError(f"{marker} gives no step ({error}). Write the last whole checkpoint's step into it.") from None
    return folder if folder.exists() else None


def checkpoints_in(root: Path) -> list[Path]:
    """Oldest first."""
    found = (each for each in root.glob("global_step_*") if each.name.removeprefix("global_step_").isdecimal())
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    """As verl reads it."""
    step = checkpoint.name.rpartition("global_step_")[2]
    if not step.isdecimal():
        raise ExtError(f"{checkpoint} is no checkpoint's folder, whose name ends in global_step_N.")
    return int(step)


def slurm_job() -> str | None:
    """The Slurm job's id, if scripts/slurm.sh launched this run."""
    return os.environ.get("SLURM_JOB_ID") if STOP_VARIABLE in os.environ else None


def is_requeued() -> bool:
    return slurm_job() is not None and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def has_saved_before_requeue(config: DictConfig) -> bool:
    """A requeued Slurm job has its first arguments again. If they name a start, obeying them would lose its work."""
    if config.trainer.val_only or not is_requeued():
        return False
    latest = latest_checkpoint(run_folder(config))
    record = read_record(latest) if latest else None
    return record is not None and record.slurm_job == slurm_job()
