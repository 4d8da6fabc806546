"""Lets megatron-core run without Transformer Engine, and without a GPU. Only devices and kernels are replaced.

Sharding, collectives, pipeline schedules, sequence packing, the loss and gradient reduction stay the real ones.
"""

import contextlib
import functools

import torch
import torch.distributed.nn.functional as collectives


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


class _Stream:
    def __getattr__(self, name):
        return lambda *args, **kwargs: self


def replace_cuda():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_stream = torch.cuda.Stream = lambda *_: _Stream()
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.nn.Module.cuda = torch.Tensor.cuda = lambda self, *args, **kwargs: self
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange", "empty_like"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    plain_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *args: plain_type(self, *args) if args else plain_type(self).replace(".", ".cuda.")


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


class PackedAttention(torch.nn.Module):
    """Causal attention within each packed sequence. Under context parallelism a rank holds two chunks of each."""

    def __init__(self, config, **_):
        super().__init__()

    def forward(self, query, key, value, mask, packed_seq_params, **_):
        from megatron.core import parallel_state

        size, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
        # A gather, written as a sum: the backward pass of torch's all_gather fails on a gloo subgroup.
        own_slot = torch.stack([torch.stack([key, value]) * (each == rank) for each in range(size)])
        keys_and_values = collectives.all_reduce(own_slot, group=parallel_state.get_context_parallel_group())
        outputs, bounds = [], packed_seq_params.cu_seqlens_q_padded.tolist()
        for start, end in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
            local, chunks = slice(start // size, end // size), torch.arange(end - start).tensor_split(2 * size)
            positions = [torch.cat([chunks[each], chunks[-1 - each]]) for each in range(size)]
            keys, values = torch.cat([part[:, local] for part in keys_and_values], dim=1).transpose(1, 2)
            visible = (positions[rank][:, None] >= torch.cat(positions)).to(query.device)
            output = torch.nn.functional.scaled_dot_product_attention(
                query[local].transpose(0, 1), keys, values, attn_mask=visible, enable_gqa=True
            )
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs)


def with_grouped_names(experts):
    """Megatron's own plain experts, with their weights under the names of Transformer Engine's grouped ones."""
    each_expert = experts._modules.pop("local_experts")
    vars(experts)["local_experts"] = each_expert
    for name in ("linear_fc1", "linear_fc2"):
        weights = {f"weight{index}": getattr(expert, name).weight for index, expert in enumerate(each_expert)}
        experts.add_module(name, torch.nn.ParameterDict(weights))


def layer_spec(provider, *_, **__):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    experts = getattr(provider, "config", provider).num_moe_experts
    spec = get_gpt_layer_local_spec(num_experts=experts, qk_layernorm=True, normalization="RMSNorm")
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
    attention.q_layernorm = attention.k_layernorm = RMSNorm if getattr(provider, "qk_layernorm", True) else None
    attention.core_attention = PackedAttention
    return spec


def replace_kernels():
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import transformer_block
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    def on_the_host(tensor, as_numpy=False, **_):
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    moe_utils.te_general_gemm, token_dispatcher.maybe_move_tensor_to_cpu = None, on_the_host
    random.CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    transformer_block.LayerNormImpl = RMSNorm


def replace_generators():
    """Megatron tracks, saves and restores CUDA's generator. The CPU's stands in for it."""
    from megatron.core.tensor_parallel import random

    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)


class FusedAdam(torch.optim.Optimizer):
    """torch's AdamW, with the count of steps in each group, where Transformer Engine keeps it."""

    def __init__(self, params, lr, betas, eps, weight_decay, **_):
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                leaf = parameter.detach()
                leaf.grad = parameter.grad
                adam = torch.optim.AdamW([leaf], group["lr"], group["betas"], group["eps"], group["weight_decay"])
                adam.state[leaf] = {**state, "step": torch.tensor(float(group.get("step", 0)))}
                adam.step()
            group["step"] = group.get("step", 0) + 1


def replace_adam():
    """With torch's own Adam, megatron-core 0.18 can't load a checkpoint into a new optimizer."""
    from megatron.core import optimizer

    if optimizer.USING_PYTORCH_OPTIMIZER:
        vars(optimizer).update(Adam=FusedAdam, USING_PYTORCH_OPTIMIZER=False)
        vars(optimizer.distrib_optimizer).update(Adam=FusedAdam, HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True)


def adapt_megatron_bridge():
    from image.no_transformer_engine import no_transformer_engine

    with no_transformer_engine():
        import verl.models.mcore.bridge  # noqa: F401
        from megatron.bridge.models import gpt_provider

    gpt_provider.transformer_engine_layer_spec = layer_spec


def adapt_mbridge():
    from mbridge.core.util import ModelType
    from mbridge.models.qwen3 import Qwen3Bridge
    from mbridge.models.qwen3moe import Qwen3MoEBridge
    from megatron.core.transformer.moe.experts import SequentialMLP

    if not hasattr(ModelType, "encoder_and_decoder"):
        ModelType.encoder_and_decoder = None  # mbridge asks for it; megatron-core 0.18 has dropped it

    def hugging_face_names(bridge, name):
        """Transformer Engine fuses these two norms into the next layer, and the bridge knows only its names."""
        name = name.replace("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight")
        if not bridge.config.num_moe_experts:
            name = name.replace("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
        return fused_names(bridge, name)

    def build_experts(experts, *args, **kwargs):
        plain_experts(experts, *args, **kwargs)
        with_grouped_names(experts)

    fused_names, plain_experts = Qwen3Bridge._weight_name_mapping_mcore_to_hf, SequentialMLP.__init__
    SequentialMLP.__init__ = build_experts
    for bridge in (Qwen3Bridge, Qwen3MoEBridge):
        bridge._get_transformer_layer_spec = layer_spec
        bridge._weight_name_mapping_mcore_to_hf = hugging_face_names
