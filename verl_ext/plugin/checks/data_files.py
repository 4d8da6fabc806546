"""Compares a job's data files with what verl's dataset, its reward and the sandboxes ask of them."""

import glob
import math
import os
from collections.abc import Iterator

from omegaconf import DictConfig, ListConfig, OmegaConf

from verl_ext.config import SweConfig
from verl_ext.errors import ExtError
from verl_ext.plugin.checkpoint import data_position
from verl_ext.plugin.checkpoint.resume import resume_folder
from verl_ext.plugin.checks.data_summary import SUFFIXES, DataSummary, summarise_file
from verl_ext.plugin.checks.findings import Caution, Finding, Need, Refusal
from verl_ext.plugin.checks.needs import sandbox_findings
from verl_ext.plugin.settings import is_requested

_TRAIN, _VALIDATION = "data.train_files", "data.val_files"
_STOCK_AGENTS = ("single_turn_agent", "tool_agent")
_STOCK_MANAGERS = ("naive", "dapo", "gdpo", "rate_limited", "remote")
_MATH_REWARD = "reward.custom_reward_function.path=pkg://verl_ext.tasks.math_reward"


class DataFiles:
    """Reads the files that can be seen from here. A dataset class of the user's own may take any format and names."""

    def __init__(self, config: DictConfig, swe: SweConfig) -> None:
        self._config, self._swe = config, swe
        self._used: list[DataSummary] = []
        self._is_custom = config.data.custom_cls.path is not None
        self.findings: list[Finding] = []
        self._rows = {key: None if self._is_custom else self._read(key) for key in (_TRAIN, _VALIDATION)}
        self.findings += [*self._size_findings(), *self._resume_findings()]
        kinds = {kind for summary in self._used for kind in summary.task_kinds}
        self.findings += sandbox_findings(swe, kinds, is_complete=None not in self._rows.values())

    def describe_rows(self) -> str:
        if self._is_custom:
            return "not checked: data.custom_cls reads it"
        training, validation = ("NOT READ" if rows is None else f"{rows:,} rows" for rows in self._rows.values())
        return f"training {training}, validation {validation}"

    def describe_length(self) -> str:
        trainer = self._config.trainer
        if trainer.val_only:
            return "no training steps"
        steps = min(self._steps_in_epochs(), trainer.total_training_steps or math.inf)
        return f"{trainer.total_epochs} epochs" if steps == math.inf else f"up to {steps:,} steps"

    def _steps_in_epochs(self) -> float:
        rows, config = self._rows[_TRAIN], self._config
        return math.inf if rows is None else rows // config.data.train_batch_size * config.trainer.total_epochs

    def _read(self, key: str) -> int | None:
        """The number of rows that verl takes before it filters long prompts, if every file could be read."""
        value = OmegaConf.select(self._config, key)
        counts = [self._read_pattern(key, str(each)) for each in (value if isinstance(value, ListConfig) else [value])]
        if None in counts:
            return None
        rows, most = sum(filter(None, counts)), OmegaConf.select(self._config, key.replace("files", "max_samples"))
        return min(rows, most) if most and most > 0 else rows

    def _read_pattern(self, key: str, pattern: str) -> int | None:
        if not pattern.endswith(SUFFIXES):
            self.findings.append(Refusal(f"{key} names {pattern}, but verl reads only {', '.join(SUFFIXES)} files."))
            return None
        if "://" in pattern:
            return None
        remedy = "Make it with verl-ext prepare, on a file system that the nodes see."
        if pattern.startswith("~"):
            remedy = "verl doesn't expand ~, so give the whole path."
        self.findings.append(Need("files", (pattern,), f"{pattern} ({key})", remedy))
        paths = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
        counts = [self._read_file(key, path) for path in paths]
        return None if not counts or None in counts else sum(filter(None, counts))

    def _read_file(self, key: str, path: str) -> int | None:
        config, trainer = self._config, self._config.trainer
        agent = config.actor_rollout_ref.rollout.agent
        try:
            summary = summarise_file(path, config.data.prompt_key, agent.default_agent_loop, self._graded_agents())
        except ExtError as error:
            self.findings.append(Refusal(f"Can't read {path} ({key}): {error}."))
            return None
        # verl loads both sets, even one that it never rolls out.
        if (not trainer.val_only) if key == _TRAIN else (trainer.val_before_train or trainer.test_freq > 0):
            self._used.append(summary)
            self.findings += self._column_findings(f"{path} ({key})", summary)
        return summary.rows

    def _graded_agents(self) -> tuple[str, ...]:
        reward = self._config.reward
        is_graded_by_a_model = reward.reward_model.enable and reward.custom_reward_function.path is None
        is_stock = reward.reward_manager.source == "register" and reward.reward_manager.name in _STOCK_MANAGERS
        has_own_manager = self._config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class")
        return _STOCK_AGENTS if is_stock and not (is_graded_by_a_model or has_own_manager) else ()

    def _column_findings(self, name: str, summary: DataSummary) -> Iterator[Finding]:
        if summary.lacking:
            prompt_key = self._config.data.prompt_key
            fields = ", ".join(
                f"{f'a list of chat messages in {field}' if field == prompt_key else field} (row {row:,})"
                for field, row in summary.lacking.items()
            )
            yield Refusal(
                f"{name} lacks {fields}. Its columns are {', '.join(summary.columns)}. Make it with verl-ext prepare."
            )
        rollout = self._config.actor_rollout_ref.rollout
        has_tools = rollout.multi_turn.tool_config_path or rollout.multi_turn.get("function_tool_path")
        if (
            has_tools
            and rollout.agent.default_agent_loop == "single_turn_agent"
            and "agent_name" not in summary.columns
        ):
            yield Caution(
                f"{name} has no agent_name, so its rows get one turn and no tool is called. "
                "Set actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent."
            )
        if self._config.reward.custom_reward_function.path is None and (unknown := _unknown_sources(summary.sources)):
            yield Refusal(
                f"{name} has the data_source {unknown[0]!r}, which verl's default reward can't grade. "
                f"Name a reward, such as {_MATH_REWARD}"
            )

    def _size_findings(self) -> Iterator[Finding]:
        trainer, batch_size = self._config.trainer, self._config.data.train_batch_size
        if self._rows[_VALIDATION] == 0:
            yield Refusal(f"{_VALIDATION} has no rows, and verl needs some even if it never validates.")
        rows = self._rows[_TRAIN]
        if trainer.val_only or rows is None:
            return
        if rows < batch_size:
            yield Refusal(
                f"{_TRAIN} gives {rows:,} rows, which is less than data.train_batch_size={batch_size}. Lower that."
            )
        elif self._steps_in_epochs() < (trainer.total_training_steps or 0):
            yield Caution(
                f"trainer.total_epochs={trainer.total_epochs} ends the run after {self._steps_in_epochs():,} of "
                f"trainer.total_training_steps={trainer.total_training_steps}, without verl's last save and "
                "validation. Raise the first, or lower the second."
            )

    def _resume_findings(self) -> Iterator[Finding]:
        rows = self._rows[_TRAIN]
        try:
            if rows and is_requested(self._config) and (checkpoint := resume_folder(self._config)):
                data_position.require_steps_left(self._config, checkpoint, rows)
                if (read := data_position.rows_read(checkpoint)) > rows:
                    yield Caution(data_position.describe_new_pass(read, rows))
        except ExtError as error:
            yield Refusal(str(error))


def _unknown_sources(sources: set[str]) -> list[str]:
    """verl keeps no list of them. Asked to grade nothing, a source that it knows fails in some other way."""
    from verl.utils.reward_score import default_compute_score

    unknown = []
    for source in sorted(sources):
        try:
            default_compute_score(source, None, None)
        except NotImplementedError:
            unknown.append(source)
        except Exception:
            continue
    return unknown
