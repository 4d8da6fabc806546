"""Runs every check on a job, and says what a step will contain, without a GPU or the weights."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_ext.config import ExtConfig
from verl_ext.errors import ExtError
from verl_ext.plugin.checkpoint.admission import admit
from verl_ext.plugin.checkpoint.resume import describe_start
from verl_ext.plugin.checks import preflight
from verl_ext.plugin.checks.cautions import cautions
from verl_ext.plugin.checks.data_files import DataFiles
from verl_ext.plugin.checks.findings import Caution, Finding, Need, Refusal
from verl_ext.plugin.checks.forecast import forecast_step
from verl_ext.plugin.checks.lengths import length_findings
from verl_ext.plugin.checks.model_sizes import ModelSizes, read_sizes
from verl_ext.plugin.checks.needs import executable_findings, file_needs
from verl_ext.plugin.checks.nodes import check_nodes, missing_here
from verl_ext.plugin.checks.parallelism import data_parallel_size, divisibility_problems, trainer_gpus
from verl_ext.plugin.settings import is_requested, read_ext

_COUNTS = (
    *("data.train_batch_size", "data.max_prompt_length", "data.max_response_length"),
    *("trainer.nnodes", "trainer.n_gpus_per_node", "actor_rollout_ref.rollout.n"),
    "actor_rollout_ref.actor.ppo_mini_batch_size",
)
_OPTIONAL_COUNTS = (
    *("trainer.total_training_steps", "actor_rollout_ref.rollout.max_model_len"),
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu",
)


def describe(config: DictConfig) -> Iterator[str]:
    """The job's table, and then its warnings. Raises ``ExtError`` if the job would fail."""
    table, notes = examine(config)
    yield from (f"{name + ':':18}{text}" for name, text in table.items())
    yield from notes


def examine(config: DictConfig) -> tuple[dict[str, str], list[str]]:
    """The job's table and its warnings, or one ``ExtError`` that lists every fault that was found."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        preflight.check_installation()
        try:
            return _examine(config)
        except OmegaConfBaseException as error:
            cause = str(error).partition("\n")[0]
            raise ExtError(f"{error.full_key or 'A key'} has no usable value: {cause}") from None


def _examine(config: DictConfig) -> tuple[dict[str, str], list[str]]:
    _require_counts(config)
    ext = preflight.narrow(config, read_ext(config))[0] if is_requested(config) else ExtConfig()
    model, data = read_sizes(config.actor_rollout_ref.model), DataFiles(config, ext.swe)
    findings: list[Finding] = [
        *(_start_refusals(config) if is_requested(config) else ()),
        *map(Caution, cautions(config, ext)),
        *(list(map(Refusal, divisibility_problems(config, model.shape))) or _verl_refusals(config)),
        *length_findings(config, model),
        *data.findings,
        *file_needs(config),
        *(executable_findings(config) if is_requested(config) else ()),
    ]
    needs = list(dict.fromkeys(each for each in findings if isinstance(each, Need)))
    is_local = OmegaConf.select(config, "ray_kwargs.ray_init.address") == "local"
    is_in_job = bool(os.environ.get("RAY_ADDRESS")) and not is_local
    if is_local:
        findings += [Refusal(f"{need.what} is missing. {need.remedy}") for need in missing_here(needs)]
    elif not is_in_job:
        text = "{0.what} is missing here. The job will stop if its nodes lack it too. {0.remedy}"
        findings += [Caution(text.format(need)) for need in missing_here(needs)]
    notes = [f"Warning: {each.text}" for each in findings if isinstance(each, Caution)]
    if refusals := dict.fromkeys(each.text for each in findings if isinstance(each, Refusal)):
        raise ExtError("\n".join([*refusals, *notes]))
    table = _table(config, ext, model, data)
    if is_in_job:
        table["Ray nodes"] = check_nodes(config, needs)
    else:
        table["Ray nodes"] = "this machine alone" if is_local else "not checked: RAY_ADDRESS is not set"
    return table, notes


def _require_counts(config: DictConfig) -> None:
    """The other checks do arithmetic on these."""
    for key in (*_COUNTS, *_OPTIONAL_COUNTS):
        value = OmegaConf.select(config, key)
        if not ((isinstance(value, int | float) and value >= 1) or (value is None and key in _OPTIONAL_COUNTS)):
            raise ExtError(f"{key}={value} must be a number, 1 or more.")


def _start_refusals(config: DictConfig) -> Iterator[Refusal]:
    for check in (preflight.check, admit):
        try:
            check(config)
        except ExtError as error:
            yield Refusal(str(error))


def _verl_refusals(config: DictConfig) -> Iterator[Refusal]:
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import validate_config

    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it says that all checks have passed
            validate_config(config, use_reference_policy=need_reference_policy(config), use_critic=need_critic(config))
    except (AssertionError, TypeError, ValueError, hydra.errors.InstantiationException) as error:
        yield Refusal(f"verl refuses this config: {error}")


def _table(config: DictConfig, ext: ExtConfig, model: ModelSizes, data: DataFiles) -> dict[str, str]:
    actor, rollout, reward = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout, config.reward
    gpus = trainer_gpus(config)
    return {
        "This run": describe_start(config),
        "Methods": _methods(config, ext),
        "Engine": f"{actor.strategy} on {gpus} GPUs, {data_parallel_size(config)} data-parallel ranks; {rollout.name}",
        "Reward": f"{reward.reward_manager.name} manager, {reward.custom_reward_function.path or 'default function'}",
        "Model": _model(model),
        "Data": data.describe_rows(),
        "Length": data.describe_length(),
        **({} if config.trainer.val_only else forecast_step(config, ext)),
    }


def _methods(config: DictConfig, ext: ExtConfig) -> str:
    names = [name for name, on in (("replay", ext.replay.enable), ("prefix sampling", ext.prefix.enable)) if on]
    return " and ".join(names) or ("neither" if is_requested(config) else "neither: no +ext= was given")


def _model(model: ModelSizes) -> str:
    if model.shape is None:
        return "NOT CHECKED: " + ("its config.json gives no sizes" if model.stored else "no config.json")
    positions = f", {model.positions:,} positions" if model.positions else ""
    return "{} layers, {} heads, {} KV heads".format(*model.shape.values()) + positions
