"""The one list of checks. A job's start and ``verl-ext check`` both go through it, without a GPU or the weights."""

import contextlib
import copy
import io
import os
import warnings
from collections.abc import Iterator
from importlib.util import find_spec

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
from verl_ext.plugin.checks.fit import describe_memory, find_gpu, fit_findings
from verl_ext.plugin.checks.lengths import length_findings
from verl_ext.plugin.checks.loss_terms import bypass_findings
from verl_ext.plugin.checks.memory import Job
from verl_ext.plugin.checks.model_sizes import read_sizes
from verl_ext.plugin.checks.names import name_findings
from verl_ext.plugin.checks.needs import executable_findings, file_needs
from verl_ext.plugin.checks.nodes import survey_here, survey_nodes
from verl_ext.plugin.checks.parallelism import divisibility_findings, separate_async_findings
from verl_ext.plugin.checks.rewards import reward_findings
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
    sizes = [*divisibility_findings(config, model)]
    own = [*_plugin_findings(config, ext)] if is_requested(config) else []
    findings: list[Finding] = [
        *reward_findings(config),
        *(sizes or _verl_refusals(config)),
        *name_findings(config),
        *bypass_findings(config),
        *separate_async_findings(config),
        *length_findings(config, model),
        *data.findings,
        *file_needs(config),
        *(executable_findings(config) if is_requested(config) else ()),
    ]
    needs = list(dict.fromkeys(each for each in findings if isinstance(each, Need)))
    is_local = OmegaConf.select(config, "ray_kwargs.ray_init.address") == "local"
    is_on_cluster = bool(os.environ.get("RAY_ADDRESS")) and not is_local
    if is_on_cluster and not is_starting and not _texts([*own, *_waived(findings)], Refusal):
        survey = survey_nodes(config, needs)
    else:
        survey = survey_here([] if is_on_cluster else needs, is_local)
    job, gpu, has_gpus = Job(config, model), find_gpu(survey.gpu_bytes), config.trainer.device != "cpu"
    if has_gpus and not sizes:  # on a cluster, a size that is only assumed must not stop a job
        findings += fit_findings(job, gpu, may_refuse=gpu.is_known or not (is_starting or is_on_cluster))
    findings = _waived([*findings, *survey.findings])
    notes = [f"Warning: {text}" for text in _texts([*own, *findings], Caution)]
    if refusals := _texts([*own, *findings], Refusal):
        raise ExtError("\n".join([*refusals, *notes, *[_WAY_OUT] * bool(_texts(findings, Refusal))]))
    if is_starting:
        return {}, notes
    memory = describe_memory(job, gpu) if has_gpus else {}
    return {**describe_job(config, ext, model, data), **memory, "Ray nodes": survey.summary}, notes


def _texts(findings: list[Finding], kind: type[Refusal | Caution]) -> list[str]:
    return list(dict.fromkeys(each.text for each in findings if isinstance(each, kind)))


def _waived(findings: list[Finding]) -> list[Finding]:
    waives = os.environ.get("VERL_EXT_CHECKS") == "warn"
    return [Caution(each.text) if waives and isinstance(each, Refusal) else each for each in findings]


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
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    # verl would load the critic's tokenizer, and ask vLLM about an unmerged adapter. Only the nodes need have those.
    model = config.actor_rollout_ref.model
    lacks_vllm = (model.lora_rank or model.lora.rank) and find_spec("vllm") is None
    if lacks_vllm or need_critic(config):
        config = copy.deepcopy(config)
        config.actor_rollout_ref.model.lora.merge = bool(lacks_vllm or model.lora.merge)
        config.critic.model._target_ = "builtins.dict"
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it says that all checks have passed
            validate_config(config, use_reference_policy=need_reference_policy(config), use_critic=need_critic(config))
            omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    except (AssertionError, TypeError, ValueError, hydra.errors.InstantiationException) as error:
        yield Refusal(f"verl refuses this config: {error}")
