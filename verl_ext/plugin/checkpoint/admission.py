"""Whether a job may have its folder, and can resume from the checkpoint that it would."""

from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig

from verl_ext.errors import ExtError
from verl_ext.plugin.checkpoint import resume
from verl_ext.plugin.checkpoint.folder_lock import FolderLock
from verl_ext.plugin.checkpoint.run_record import read_record
from verl_ext.plugin.checkpoint.run_settings import defining_differences, settings_of
from verl_ext.plugin.checkpoint.state_files import read_state

_CONTENTS = "actor_rollout_ref.actor.checkpoint.load_contents"


def admit(config: DictConfig) -> None:
    """Before Ray starts. It writes nothing."""
    if resume.may_save(config):
        FolderLock(resume.run_folder(config)).refuse_if_renewed()
    check_checkpoint(config)


def check_checkpoint(config: DictConfig) -> None:
    folder = resume.resume_folder(config)
    if folder is None or not folder.is_dir():  # a login node may not see it
        return
    if problem := next(_problems(config, folder), None):
        raise ExtError(f"{problem} Nothing was deleted.")
    read_state(folder, None, config.transfer_queue.backend.SimpleStorage.num_data_storage_units)


def _problems(config: DictConfig, folder: Path) -> Iterator[str]:
    record, contents = read_record(folder), set(config.actor_rollout_ref.actor.checkpoint.load_contents or ())
    is_chosen = config.trainer.resume_mode == "resume_path" or resume.has_saved_before_requeue(config)
    if record and not is_chosen and (changes := defining_differences(record.settings, settings_of(config))):
        yield (
            f"{folder} is another run's, with these settings changed: {', '.join(changes)}. Give this run its own "
            "trainer.experiment_name or trainer.default_local_dir. To go on from that checkpoint all the same, set "
            f"trainer.resume_mode=resume_path trainer.resume_from_path={folder}."
        )
    if contents and not any(folder.glob("actor/*")):
        yield (
            f"{folder / 'actor'} is missing or empty. Put it back, or resume another step with "
            "trainer.resume_mode=resume_path and trainer.resume_from_path."
        )
    if record and record.weights_only and contents & {"optimizer", "extra"}:
        yield f"Rotation has kept only the weights of {folder}. To go on from those, set {_CONTENTS}=[model]."
