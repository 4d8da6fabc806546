"""Arithmetic on a job's parallel sizes."""

import math
from collections.abc import Iterator, Mapping

from omegaconf import DictConfig, OmegaConf

from verl_ext.errors import ExtError
from verl_ext.plugin.checks.findings import Refusal

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_ULYSSES = "ulysses_sequence_parallel_size"
_SPLIT_KEYS: dict[str, tuple[str, ...]] = {
    "megatron": ("megatron.context_parallel_size",),
    "veomni": ("veomni.ulysses_parallel_size",),
    "torchtitan": ("torchtitan.tensor_parallel_size",),
    "fsdp_turbo": ("fsdp_config.turbo_config.distributed.ulysses_parallel_size",),
}


def row_multiple(actor: DictConfig) -> int:
    """What the number of rows that one rank gets in one mini-batch must divide by."""
    multiple = 1 if actor.use_dynamic_bsz else actor.ppo_micro_batch_size_per_gpu or 1
    if actor.strategy == "megatron" and (actor.megatron.virtual_pipeline_model_parallel_size or 1) > 1:
        multiple *= actor.megatron.pipeline_model_parallel_size  # the interleaved schedule takes whole rounds
    return multiple


def sequence_split(config: DictConfig, section: str) -> tuple[str, int]:
    """The key and the number of ranks that share a row, by which verl multiplies that engine's token budget."""
    names = _SPLIT_KEYS.get(OmegaConf.select(config, f"{section}.strategy"))
    if names is None:
        names = (f"fsdp.{_ULYSSES}",) if section == "critic" else (_ULYSSES, f"fsdp_config.{_ULYSSES}")
    sizes = [(f"{section}.{name}", OmegaConf.select(config, f"{section}.{name}") or 1) for name in names]
    return next((each for each in sizes if each[1] > 1), sizes[0])


def _model_parallel_sizes(config: DictConfig) -> dict[str, int]:
    actor = config.actor_rollout_ref.actor
    if actor.strategy != "megatron":
        return dict([sequence_split(config, _ACTOR)])
    names = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    return {f"{_ACTOR}.megatron.{name}": actor.megatron[name] for name in names}


def trainer_gpus(config: DictConfig) -> int:
    return config.trainer.nnodes * config.trainer.n_gpus_per_node


def data_parallel_size(config: DictConfig) -> int:
    return max(trainer_gpus(config) // math.prod(_model_parallel_sizes(config).values()), 1)


def divisibility_findings(config: DictConfig, shape: Mapping[str, int] | None) -> Iterator[Refusal]:
    for count, what, sizes in _divisions(config, shape):
        if min(sizes.values(), default=1) < 1:
            raise ExtError(f"{min(sizes, key=sizes.__getitem__)} must be 1 or more.")
        if count % math.prod(sizes.values()):
            named = " x ".join(f"{key}={size}" for key, size in sizes.items())
            yield Refusal(f"{count} {what} do not divide by {named}. Choose sizes that divide them.")


def _divisions(config: DictConfig, shape: Mapping[str, int] | None) -> Iterator[tuple[int, str, dict[str, int]]]:
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    gpus = trainer_gpus(config)
    replica = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "data_parallel_size")
    yield gpus, "GPUs", _model_parallel_sizes(config)
    yield gpus, "GPUs", {f"{_ROLLOUT}.{name}": rollout[name] for name in replica}
    if not config.trainer.val_only:
        ranks = data_parallel_size(config)
        sizes = {"data-parallel ranks": ranks, "rows of a round of micro-batches": row_multiple(actor)}
        yield actor.ppo_mini_batch_size * rollout.n, f"rows of a mini-batch ({_ACTOR}.ppo_mini_batch_size x n)", sizes
    if shape is None:
        return
    layers, heads, kv_heads = shape.values()
    rollout_tp = {f"{_ROLLOUT}.tensor_model_parallel_size": rollout.tensor_model_parallel_size}
    yield heads, "attention heads", rollout_tp
    if rollout.tensor_model_parallel_size % kv_heads:  # vLLM can also replicate them
        yield kv_heads, "KV heads", rollout_tp
    if actor.strategy != "megatron":
        yield heads, "attention heads", _model_parallel_sizes(config)
        return
    megatron, key = actor.megatron, f"{_ACTOR}.megatron"
    for count, what in ((heads, "attention heads"), (kv_heads, "KV heads")):
        yield count, what, {f"{key}.tensor_model_parallel_size": megatron.tensor_model_parallel_size}
    if not any("pipeline" in name and value for name, value in megatron.override_transformer_config.items()):
        stages = ("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size")
        yield layers, "layers", {f"{key}.{name}": megatron[name] for name in stages if megatron[name]}
