"""What a run knows of its earlier starts: which checkpoints are its own, and which validations are done."""

import math
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from verl_ext.core.scores import scores
from verl_ext.plugin.checkpoint import resume
from verl_ext.plugin.checkpoint.rotation import model_files
from verl_ext.plugin.checkpoint.run_record import RunRecord, read_record
from verl_ext.plugin.checkpoint.run_settings import is_same_experiment, settings_of

VALIDATED = "verl_ext_validated.txt"
"""In the run's folder. It names the Slurm job that has validated before training, and may have no checkpoint yet."""


class History:
    def __init__(self, config: DictConfig) -> None:
        self.root = resume.run_folder(config)
        self._settings = settings_of(config)
        folder, is_same_job = resume.resume_folder(config), resume.has_saved_before_requeue(config)
        # A checkpoint that the user named is the start of a new run, which must never remove it.
        is_named = config.trainer.resume_mode == "resume_path" and not is_same_job
        self._restarts_from = None if is_named else folder
        record = read_record(self._restarts_from) if self._restarts_from else None
        self._validation_due = record is not None and record.validation_due
        self.rows_before = record.rows if record else None
        self.run, self._steps = uuid.uuid4().hex, []
        self._files_before: dict[str, int] = {}
        # A Slurm job that is requeued before its first save has no record to go by.
        job = resume.slurm_job()
        first = uuid.uuid5(uuid.NAMESPACE_URL, f"{self.root}#{job}").hex if job else self.run
        self.origin = (record.origin or record.run) if record else first
        # A variant that resumes the first one's folder by mistake must not remove that one's results.
        if folder and record and (is_same_job or is_same_experiment(record.settings, self._settings)):
            self.run, self._steps = record.run, [*record.earlier_steps, resume.step_of(folder)]
        self.leaves_earlier_checkpoints = self._restarts_from is not None and not self._steps

    def validates_first(self, trainer: DictConfig) -> bool:
        """A restart validates only if its checkpoint's own validation was put off or cut short."""
        if trainer.val_only:
            return trainer.val_before_train
        if self._restarts_from is not None:
            return self._validation_due and trainer.test_freq > 0
        note = self.root / VALIDATED
        is_done = resume.is_requeued() and note.is_file() and note.read_text() == resume.slurm_job()
        return trainer.val_before_train and not is_done

    def record_save(self, step: int, validation_due: bool, rows: int) -> None:
        """Before the save, so that a half-written folder can be told from another run's."""
        self._files_before = model_files(self._folder(step))
        RunRecord(
            run=self.run,
            origin=self.origin,
            rows=rows,
            earlier_steps=[each for each in self._steps if self._folder(each).exists()],
            slurm_job=resume.slurm_job(),
            settings=self._settings,
            validation_due=validation_due,
        ).write(self._folder(step))
        self._steps.append(step)

    def record_files(self, step: int) -> None:
        """After verl's save. What an earlier attempt at this step left, and verl did not write again, is not verl's."""
        files = model_files(self._folder(step)).items() - self._files_before.items()
        self._amend(step, files=sorted(name for name, _ in files))

    def record_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        folder = self._folder(step)
        if step in self._steps or folder == self._restarts_from:
            found = {name: float(score) for name, score in scores(metrics).items() if math.isfinite(score)}
            self._amend(step, validation_due=False, scores=found)
        elif job := resume.slurm_job():
            self.root.mkdir(parents=True, exist_ok=True)
            (self.root / VALIDATED).write_text(job)

    def _amend(self, step: int, **values: Any) -> None:
        if record := read_record(self._folder(step)):
            record.model_copy(update=values).write(self._folder(step))

    def _folder(self, step: int) -> Path:
        return self.root / f"global_step_{step}"
