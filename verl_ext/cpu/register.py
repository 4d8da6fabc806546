"""Imported by verl in every process of a CPU run. Each part loads only where verl loads its own."""

import gc
import importlib
from types import ModuleType
from typing import Any

from wrapt import when_imported, wrap_function_wrapper

import verl_ext.cpu.platform  # noqa: F401  (must be registered before anything asks for the device)

ROLLOUT_NAME = "transformers"
POLL_SECONDS = 0.05

# With torch and transformers loaded a full collection is slow, and by default imports and steps trigger many.
gc.set_threshold(50_000, 10, 10)


@when_imported("verl.workers.engine")
def _register_engine(_: ModuleType) -> None:
    importlib.import_module("verl_ext.cpu.engine")


@when_imported("verl.workers.rollout.base")
def _register_adapter(module: ModuleType) -> None:
    module._ROLLOUT_REGISTRY[ROLLOUT_NAME, "async"] = "verl_ext.cpu.replica.CpuServerAdapter"


@when_imported("verl.workers.rollout.replica")
def _register_replica(module: ModuleType) -> None:
    module.RolloutReplicaRegistry.register(
        ROLLOUT_NAME, lambda: importlib.import_module("verl_ext.cpu.replica").CpuReplica
    )


@when_imported("verl.checkpoint_engine")
def _register_weight_transport(_: ModuleType) -> None:
    importlib.import_module("verl_ext.cpu.weight_sync")


@when_imported("verl.trainer.ppo.v1.replay_buffer")
def _poll_faster(module: ModuleType) -> None:
    """verl looks for finished rollouts every 2 s, which is longer than a tiny model's whole step."""

    def init(original: Any, sampler: Any, args: tuple, kwargs: dict) -> None:
        original(*args, **kwargs)
        sampler.poll_interval = min(sampler.poll_interval, POLL_SECONDS)

    wrap_function_wrapper(module, "ReplayBuffer.__init__", init)


@when_imported("verl.utils.fsdp_utils")
def _copy_saved_weights(module: ModuleType) -> None:
    """separate_async keeps the old policy with ``Tensor.cpu()``, which copies nothing on a CPU."""

    def save(original: Any, _: Any, args: tuple, kwargs: dict) -> tuple:
        shards, spec = original(*args, **kwargs)
        return {name: (shard.clone(), shard_spec) for name, (shard, shard_spec) in shards.items()}, spec

    wrap_function_wrapper(module, "fsdp2_sharded_save_to_cpu", save)
