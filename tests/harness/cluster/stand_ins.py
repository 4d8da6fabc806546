"""Loaded by verl in each process of a two-host job. In the ranks, it replaces CUDA and its kernels."""

import os

import torch
from wrapt import patch_function_wrapper, when_imported

from verl_ext.cpu import platform


def _join_over_the_network():
    """The CPU platform's ranks meet in a file. These meet at the address that verl chose, as a cluster's do."""
    if "WG_BACKEND" in os.environ and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")


platform.join_process_group = _join_over_the_network


@when_imported("verl.workers.config.engine")
def _allow_fp32(module):
    @patch_function_wrapper(module, "McoreEngineConfig.__post_init__")
    def check(original, config, args, kwargs):
        dtype = config.dtype
        object.__setattr__(config, "dtype", "bfloat16" if dtype == "float32" else dtype)
        original()
        object.__setattr__(config, "dtype", dtype)


@when_imported("verl.workers.engine.megatron.transformer_impl")
def _replace_cuda(module):
    @patch_function_wrapper(module, "MegatronEngine.__init__")
    def init(original, engine, args, kwargs):
        from harness import megatron_shims

        megatron_shims.adapt_megatron_bridge()
        megatron_shims.replace_cuda()
        megatron_shims.replace_kernels()
        megatron_shims.replace_generators()
        megatron_shims.replace_adam()
        original(*args, **kwargs)

    @patch_function_wrapper(module, "MegatronEngine.load_checkpoint")
    def load(original, engine, args, kwargs):
        """In fp32 the optimizer has no master copy, and loads into the parameters themselves."""
        with torch.set_grad_enabled(engine.param_dtype != torch.float32):
            return original(*args, **kwargs)
