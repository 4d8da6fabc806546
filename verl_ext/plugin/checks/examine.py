"""The one list of checks. A job's start and ``verl-ext check`` both go through it, without a GPU or the weights."""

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
from verl_ext.plugin.checks import preflight
from verl_ext.plugin.checks.cautions import cautions
from verl_ext.plugin.checks.data_files import DataFiles
from verl_ext.plugin.checks.findings import Caution, Finding, Need, Refusal
from verl_ext.plugin.checks.lengths import length_findings
from verl_ext.plugin.checks.model_sizes import read_sizes
from verl_ext.plugin.checks.needs import executable_findings, file_needs
from verl_ext.plugin.checks.nodes import check_nodes, missing_here
from verl_ext.plugin.checks.parallelism import divisibility_findings
from verl_ext.plugin.checks.table import describe_job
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
_WAY_OUT = "If a check has misjudged your job, set VERL_EXT_CHECKS=warn to go on with a warning."


def examine(config: DictConfig, is_starting: bool = False) -> tuple[dict[str, str], list[str]]:
    """The job's table and its warnings, or one ``ExtError`` that lists every fault that was found.

    A job that is starting gets no table, and its nodes are not asked: ``main_ppo`` has yet to connect to Ray.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            preflight.check_installation(config)
            return _examine(config, is_starting)
        except OmegaConfBaseException as error:
            cause = str(error).partition("\n")[0]
            raise ExtError(f"{error.full_key or 'A key'} has no usable value: {cause}") from None


def _examine(config: DictConfig, is_starting: bool) -> tuple[dict[str, str], list[str]]:
    for key in (*_COUNTS, *_OPTIONAL_COUNTS):  # the other checks do arithmetic on these
        value = OmegaConf.select(config, key)
        if not ((isinstance(value, int | float) and value >= 1) or (value is None and key in _OPTIONAL_COUNTS)):
            raise ExtError(f"{key}={value} must be a number, 1 or more.")
    ext = preflight.narrow(config, read_ext(config))[0] if is_requested(config) else ExtConfig()
    model, data = read_sizes(config.actor_rollout_ref.model), DataFiles(config, ext.swe)
    findings: list[Finding] = [
        *(list(divisibility_findings(config, model.shape)) or _verl_refusals(config)),
        *length_findings(config, model),
        *data.findings,
        *file_needs(config),
        *(executable_findings(config) if is_requested(config) else ()),
    ]
    needs = list(dict.fromkeys(each for each in findings if isinstance(each, Need)))
    is_local = OmegaConf.select(config, "ray_kwargs.ray_init.address") == "local"
    is_on_cluster = bool(os.environ.get("RAY_ADDRESS")) and not is_local
    findings += () if is_on_cluster else missing_here(needs, is_local)
    if os.environ.get("VERL_EXT_CHECKS") == "warn":
        findings = [Caution(each.text) if isinstance(each, Refusal) else each for each in findings]
    way_out = [_WAY_OUT] if any(isinstance(each, Refusal) for each in findings) else []
    findings[:0] = _plugin_findings(config, ext) if is_requested(config) else ()
    notes = [f"Warning: {each.text}" for each in findings if isinstance(each, Caution)]
    if refusals := dict.fromkeys(each.text for each in findings if isinstance(each, Refusal)):
        raise ExtError("\n".join([*refusals, *notes, *way_out]))
    if is_starting:
        return {}, notes
    nodes = "this machine alone" if is_local else "not checked: RAY_ADDRESS is not set"
    table = describe_job(config, ext, model, data)
    return {**table, "Ray nodes": check_nodes(config, needs) if is_on_cluster else nodes}, notes


def _plugin_findings(config: DictConfig, ext: ExtConfig) -> Iterator[Finding]:
    """Those that guard the gradient and the checkpoints, and that no variable waives."""
    for check in (preflight.check, admit):
        try:
            check(config)
        except ExtError as error:
            yield Refusal(str(error))
    yield from map(Caution, cautions(config, ext))


def _verl_refusals(config: DictConfig) -> Iterator[Refusal]:
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import validate_config

    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it says that all checks have passed
            validate_config(config, use_reference_policy=need_reference_policy(config), use_critic=need_critic(config))
    except (AssertionError, TypeError, ValueError, hydra.errors.InstantiationException) as error:
        yield Refusal(f"verl refuses this config: {error}")
