"""Extends the probe to Megatron's ranks on two hosts. Each start of a job records into a folder of its own."""

import asyncio
import functools
import importlib
import os
import pickle
import socket
from pathlib import Path

import torch
from wrapt import patch_function_wrapper, when_imported

_START = os.environ.get("SLURM_RESTART_COUNT", "0")
os.environ["PROBE_FOLDER"] = str(Path(os.environ["PROBE_JOB"], f"start-{_START}"))
os.makedirs(os.environ["PROBE_FOLDER"], exist_ok=True)
if _START != "0":
    os.environ["PROBE_HANG"] = ""
probe = importlib.import_module("harness.probe")
_update = {}


@patch_function_wrapper(probe, "record")
def _record(original, _, args, kwargs):
    """All ranks of one model get the same rows. The one that has the loss speaks for them."""
    if args != ("update",):
        original(*args, **kwargs)
    elif _update.pop("is_source"):
        original(*args, **{**kwargs, **_update})
    if args == ("update",):
        _update.clear()


def _gather_gradients(engine):
    """The distributed optimizer leaves each rank the gradient of its own shard alone."""
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    for bucket in (bucket for chunk in engine.module for buffer in chunk.buffers for bucket in buffer.buckets):
        shards = list(bucket.grad_data.chunk(group.size()))
        torch.distributed.all_gather(shards, shards[group.rank()].clone(), group=group)


def _optimizer_state(optimizer):
    """The learning rate, and a sum over the weights and over each of Adam's values."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    sums = {"weights": sum(float(each.detach().abs().sum()) for each in parameters)}
    for name in ("exp_avg", "exp_avg_sq"):
        sums[name] = sum(float(state[name].abs().sum()) for state in optimizer.state.values())
    return {"lr": optimizer.param_groups[0]["lr"], "sums": {**sums, "steps": optimizer.param_groups[0].get("step")}}


@when_imported("verl.workers.engine.megatron.transformer_impl")
def _watch_megatron(module):
    @patch_function_wrapper(module, "MegatronEngine.forward_backward_batch")
    def forward_backward_batch(original, engine, args, kwargs):
        engine.rank = engine.get_data_parallel_rank()  # the probe asks for it, and only FSDP's engine has one
        return {"loss": [], **original(*args, **kwargs)}

    @patch_function_wrapper(module, "MegatronEngine.optimizer_step")
    def optimizer_step(original, engine, args, kwargs):
        from harness.engines import megatron_gradients

        size = sum(each.numel() for chunk in engine.module for each in chunk.parameters())
        probe.record("optimizer", host=socket.gethostname(), size=size, **_optimizer_state(engine.optimizer.optimizer))
        _update["is_source"] = engine.is_mp_src_rank_with_outputs()
        if probe.current_step() == 1 or size < 10**7:  # a real model's record takes a gigabyte
            weights = engine.bridge.export_hf_weights(engine.module, show_progress=False)
            _update["weights"] = {name: value.detach().clone() for name, value in weights}
            _gather_gradients(engine)
            _update["gradients"] = megatron_gradients(engine)
        probe.hang_if_asked("update")
        return original(*args, **kwargs)

    @patch_function_wrapper(module, "MegatronEngine.lr_scheduler_step")
    def lr_scheduler_step(original, engine, args, kwargs):
        rate = original(*args, **kwargs)
        probe.record("updated", host=socket.gethostname(), **_optimizer_state(engine.optimizer.optimizer))
        return rate


@when_imported("verl.workers.rollout.llm_server")
def _hold_episodes(module):
    @patch_function_wrapper(module, "LLMServerClient._acquire_server")
    async def acquire_server(original, _, args, kwargs):
        if os.environ["PROBE_HANG"] == f"episodes:{probe.current_step()}":
            (probe.FOLDER / "hanging").touch()
            await asyncio.sleep(600)
        return await original(*args, **kwargs)


@when_imported("verl.utils.transferqueue_utils")
def _count_bytes(module):
    def size(column):
        is_tensor = isinstance(column, torch.Tensor)
        return (
            (column.values() if column.is_nested else column).nbytes
            if is_tensor
            else len(pickle.dumps(column.tolist()))
        )

    original = module._meta_to_realdata

    @functools.wraps(original)  # Ray pickles it with the ranks' class, and can't pickle wrapt's wrappers
    def fetch(meta):
        """What a rank fetches for a pass, and what it would have fetched of the same rows under stock verl."""
        data = original(meta)
        if "WG_BACKEND" in os.environ:
            if isinstance(meta, module.BatchMeta):
                meta = module.batch_meta2kv_batch_meta(meta)
            whole = module.tq.kv_batch_get(meta.keys, meta.partition_id)
            sizes = {name: size(column) for name, column in whole.items()}
            probe.record("fetch", sizes=sizes, fields=[name for name in sizes if name in data])
        return data

    module._meta_to_realdata = fetch
