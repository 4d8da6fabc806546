"""Computes mini-batches' losses and gradients in one of verl's engines, on one GPU.

python -m harness.cuda.engines FOLDER ENGINE        reads FOLDER/job.pt, writes FOLDER/ENGINE.pt
"""

import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from harness import megatron_shims
from harness.cuda.watch import WatchedLoss
from harness.engines import NO_FUSIONS, as_batch, megatron_gradients

RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class Engine(NamedTuple):
    strategy: str
    dtype: str
    is_packed: bool = True


ENGINES = {
    "fsdp2_fp32": Engine("fsdp2", "float32"),
    "fsdp2_bf16": Engine("fsdp2", "bfloat16"),
    "fsdp2_bf16_padded": Engine("fsdp2", "bfloat16", is_packed=False),
    "fsdp1_bf16": Engine("fsdp", "bfloat16"),
    "megatron_fp32": Engine("megatron", "float32"),
    "megatron_bf16": Engine("megatron", "bfloat16"),
}


class Result(NamedTuple):
    loss: float
    gradients: dict[str, torch.Tensor]
    by_token: dict[tuple[str, int], torch.Tensor]
    """For each row, the loss's gradient at each position's log-prob."""


def build(kind, path):
    from verl.trainer.config import CheckpointConfig
    from verl.workers import config as configs
    from verl.workers.engine import EngineRegistry

    model = configs.HFModelConfig(
        path=path,
        override_config={"attn_implementation": "sdpa"},
        use_remove_padding=kind.is_packed,
    )
    if kind.strategy == "megatron":
        megatron_shims.adapt_megatron_bridge()
        megatron_shims.replace_kernels()
        config = configs.McoreEngineConfig(
            vanilla_mbridge=False,
            param_offload=True,
            optimizer_offload=True,
            override_transformer_config={**NO_FUSIONS, **RECOMPUTE},
        )
        object.__setattr__(config, "dtype", kind.dtype)  # verl's config refuses fp32
        optimizer = configs.McoreOptimizerConfig(lr=1e-6, total_training_steps=1)
    else:
        precision = {"param_dtype": kind.dtype}
        config = configs.FSDPEngineConfig(strategy=kind.strategy, mixed_precision=precision, use_orig_params=True)
        optimizer = configs.FSDPOptimizerConfig(total_training_steps=1)
    engine = EngineRegistry.new("language_model", kind.strategy, model, config, optimizer, CheckpointConfig())
    engine.initialize()
    return engine


def gradients_of(engine, kind):
    if kind.strategy == "megatron":
        found = megatron_gradients(engine)
    else:
        found = {name.replace("_fsdp_wrapped_module.", ""): p.grad for name, p in engine.module.named_parameters()}
        found = {name: value.full_tensor() if kind.strategy == "fsdp2" else value for name, value in found.items()}
    return {name: value.to("cpu", torch.float32, copy=True) for name, value in found.items()}


def main(folder, name):
    from verl.utils.config import omega_conf_to_dataclass
    from verl.utils.device import get_nccl_backend
    from verl.workers.utils.losses import ppo_loss

    from verl_ext.plugin.workers.loss import ClipRule, wrapped_loss

    kind, job = ENGINES[name], torch.load(folder / "job.pt", weights_only=False)
    store = torch.distributed.FileStore(str(folder / f"{name}.store"), 1)
    torch.distributed.init_process_group(get_nccl_backend(), store=store, rank=0, world_size=1)
    engine, results = build(kind, job["model"]), {}
    common = {"use_remove_padding": kind.is_packed, "use_fused_kernels": False, "temperature": 1.0}
    for case, (actor, rows, settings) in job["cases"].items():
        loss_fn = partial(wrapped_loss, partial(ppo_loss, config=omega_conf_to_dataclass(actor)), ClipRule(actor))
        watched = WatchedLoss(loss_fn)
        with engine.train_mode():
            engine.optimizer_zero_grad()
            data = as_batch(rows, {**settings, **common})
            output = engine.forward_backward_batch(data, watched)
            results[case] = sum(output["loss"]), gradients_of(engine, kind), watched.gradients
    torch.save(results, folder / f"{name}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
