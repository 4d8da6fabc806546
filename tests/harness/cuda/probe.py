"""Extends the probe for a GPU: an update's record moves to the CPU, and gains the log-probs and their gradient."""

import torch
from torch.utils._pytree import tree_map_only
from wrapt import patch_function_wrapper, when_imported

from harness import probe
from harness.cuda.watch import WatchedLoss

_update = {}


@patch_function_wrapper(probe, "record")
def _record(original, _, args, kwargs):
    if args == ("update",):
        kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, {**kwargs, **_update})
    original(*args, **kwargs)


@when_imported("verl.workers.engine.base")
def _watch_log_probs(module):
    @patch_function_wrapper(module, "BaseEngine.train_batch")
    def train_batch(original, _, args, kwargs):
        watched = WatchedLoss(kwargs["loss_function"])
        _update.update(log_probs=watched.log_probs, by_token=watched.gradients)
        return original(*args, loss_function=watched)


@when_imported("verl.workers.engine.megatron.transformer_impl")
def _watch_megatron(module):
    @patch_function_wrapper(module, "MegatronEngine.initialize")
    def initialize(original, engine, args, kwargs):
        from harness import megatron_shims

        engine.rank = torch.distributed.get_rank()  # the probe asks for it, and only FSDP's engine has one
        megatron_shims.adapt_megatron_bridge()
        megatron_shims.replace_kernels()
        megatron_shims.replace_adam()
        return original(*args, **kwargs)

    @patch_function_wrapper(module, "MegatronEngine.optimizer_step")
    def optimizer_step(original, engine, args, kwargs):
        from harness.engines import megatron_gradients

        weights = engine.bridge.export_hf_weights(engine.module, show_progress=False)
        _update["weights"] = {name: value.detach().clone() for name, value in weights}
        _update["gradients"] = megatron_gradients(engine)
        return original(*args, **kwargs)
