"""Computes one mini-batch's loss and gradients in verl's own engine, under several parallel layouts.

    python -m harness.engines FOLDER        reads FOLDER/job.pt, writes FOLDER/LAYOUT.pt

The imports take most of the time, so they happen once, and each layout's ranks are forked from this process.
"""

import multiprocessing
import os
import sys
from functools import partial
from pathlib import Path

import torch

from harness import experts, megatron_shims

NO_FUSIONS = dict.fromkeys(
    (
        "apply_rope_fusion",
        "bias_activation_fusion",
        "bias_dropout_fusion",
        "cross_entropy_loss_fusion",
        "gradient_accumulation_fusion",
        "masked_softmax_fusion",
        "moe_grouped_gemm",
        "moe_permute_fusion",
        "persist_layer_norm",
    ),
    False,
)
RECOMPUTE_ONE_LAYER = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}


def megatron_engine(model, loader, tp=1, sp=False, pp=1, cp=1, ep=1, routes=False, recompute=False, **_):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import EngineRouterReplayConfig, McoreEngineConfig, McoreOptimizerConfig
    from verl.workers.engine.megatron import MegatronEngineWithLMHead

    overrides = NO_FUSIONS | (RECOMPUTE_ONE_LAYER if recompute else {})
    config = McoreEngineConfig(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        context_parallel_size=cp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=1 if ep > 1 else None,
        router_replay=EngineRouterReplayConfig(mode="R3" if routes else "disabled"),
        sequence_parallel=sp,
        use_distributed_optimizer=False,  # so that every rank ends with whole gradients
        vanilla_mbridge=loader == "mbridge",
        override_transformer_config={**overrides, "sequence_parallel": sp, "use_cpu_initialization": True},
    )
    object.__setattr__(config, "dtype", "float32")
    optimizer = McoreOptimizerConfig(lr=1e-6, total_training_steps=1)
    return MegatronEngineWithLMHead(model, config, optimizer, CheckpointConfig())


def megatron_gradients(engine):
    parameters = [parameter for chunk in engine.module for parameter in chunk.parameters()]
    weights = [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = parameter.main_grad.to(parameter.dtype, copy=True)  # another type would drop Megatron's hooks
    export = engine.bridge.export_weights if engine.vanilla_bridge else engine.bridge.export_hf_weights
    gradients = {name: value.detach().clone() for name, value in export(engine.module)}
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.data = weight
    return gradients


def fsdp_engine(model, **_):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig

    from verl_ext.cpu.engine import CpuEngine

    config = FSDPEngineConfig(strategy="fsdp2", use_torch_compile=False, mixed_precision={"param_dtype": "fp32"})
    return CpuEngine(model, config, FSDPOptimizerConfig(total_training_steps=1), CheckpointConfig())


def fsdp_gradients(engine):
    return {name: parameter.grad.full_tensor().clone() for name, parameter in engine.module.named_parameters()}


def gradient_error(found, expected):
    found, expected = (torch.cat([each[name].flatten() for name in expected]) for each in (found, expected))
    return float((found - expected).norm() / expected.norm())


def as_batch(rows, settings):
    from verl.utils import tensordict_utils as tu

    columns = {name: [row[name] for row in rows] for name in rows[0]}
    for name in columns.keys() - {"uid", "session_id"}:
        columns[name] = torch.nested.as_nested_tensor(columns[name], layout=torch.jagged)
    return tu.get_tensordict(columns, settings)


def run_rank(folder, name, layout, rank, job):
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.config import HFModelConfig
    from verl.workers.utils.losses import ppo_loss

    from verl_ext.plugin.workers.loss import ClipRule, wrapped_loss

    store = torch.distributed.FileStore(str(folder / f"{name}.store"), layout["ranks"])
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=layout["ranks"])
    build, read_gradients = (fsdp_engine, fsdp_gradients) if name == "fsdp2" else (megatron_engine, megatron_gradients)
    model = HFModelConfig(
        path=job["moe" if "ep" in layout else "model"], override_config={"attn_implementation": "sdpa"}
    )
    engine = build(model, loader=job["loader"], **layout)
    engine.initialize()
    results = {}
    for case, (actor, cells, settings) in job["cases"].items():
        rows = cells[engine.get_data_parallel_rank()] if engine.get_data_parallel_size() > 1 else cells[0] + cells[1]
        if layout.get("routes"):
            rows, settings = list(map(experts.with_routes, rows)), {**settings, "enable_routing_replay": True}
        data = as_batch(rows, {**settings, "use_remove_padding": name != "fsdp2", "temperature": 1.0})
        loss_fn = partial(wrapped_loss, partial(ppo_loss, config=omega_conf_to_dataclass(actor)), ClipRule(actor))
        with engine.train_mode():
            engine.optimizer_zero_grad()
            output = engine.forward_backward_batch(data, loss_fn)
            gradients = read_gradients(engine)
        is_source = engine.is_mp_src_rank_with_outputs()
        loss = torch.tensor(sum(output["loss"]) / engine.get_data_parallel_size() if is_source else 0.0)
        torch.distributed.all_reduce(loss)
        results[case] = loss.item(), gradients
    if rank == 0:
        torch.save(results, folder / f"{name}.pt")
    torch.distributed.barrier()


def run_layout(folder, name, job):
    context, layout = multiprocessing.get_context("fork"), job["layouts"][name]
    ranks = [context.Process(target=run_rank, args=(folder, name, layout, r, job)) for r in range(layout["ranks"])]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(timeout=120)
        process.kill()


def main(folder):
    os.environ.update(VERL_PLATFORM="cpu", VERL_USE_EXTERNAL_MODULES="verl_ext.cpu.platform", GLOO_SOCKET_IFNAME="lo")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    torch.set_num_threads(1)
    import verl.workers.engine.megatron.transformer_impl as megatron
    from transformers import Qwen3ForCausalLM, Qwen3MoeForCausalLM  # noqa: F401

    job = torch.load(folder / "job.pt", weights_only=False)
    run_layout(folder, "fsdp2", job)  # it needs no shims

    {"Megatron-Bridge": megatron_shims.adapt_megatron_bridge, "mbridge": megatron_shims.adapt_mbridge}[job["loader"]]()
    megatron_shims.replace_cuda()
    megatron_shims.replace_kernels()
    megatron_shims.replace_generators()
    megatron.set_random_seed = lambda seed: None  # it seeds CUDA; there is no dropout, and the weights are loaded
    for name in job["layouts"].keys() - {"fsdp2"}:
        run_layout(folder, name, job)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
