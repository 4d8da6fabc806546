"""A tiny Qwen3 mixture of experts, and the routes that a rollout server might have recorded for it."""

import contextlib
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

LAYERS, EXPERTS, CHOSEN = 2, 4, 2
_SHARED = ("vocab_size", "hidden_size", "head_dim", "num_attention_heads", "num_key_value_heads", "rope_parameters")
_TOKENS = ("pad_token_id", "eos_token_id")


def mixture_like(dense, folder):
    """Each expert is the dense model's MLP with noise, so that the rows' old log-probs stay near this model's."""
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        **{name: getattr(dense.config, name) for name in (*_SHARED, *_TOKENS)},
        num_hidden_layers=LAYERS,
        num_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        moe_intermediate_size=dense.config.intermediate_size,
        norm_topk_prob=True,
    )
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    weights = dense.state_dict()
    with torch.no_grad():
        for name, value in by_expert(dict(model.named_parameters())).items():
            layer, is_expert, rest = name.partition(".experts.")
            if is_expert:
                value.mul_(0.3).add_(weights[f"{layer}.{rest.partition('.')[2]}"])
            elif name in weights:
                value.copy_(weights[name])
    model.save_pretrained(folder)
    return model


def by_expert(tensors):
    """Under the names that a checkpoint has. In memory, transformers stacks the experts, and joins gate and up."""
    named = {}
    for name, tensor in tensors.items():
        owner, _, kind = name.rpartition(".")
        if not owner.endswith(".experts"):
            named[name] = tensor
            continue
        parts = kind.removesuffix("_proj").split("_")
        for index, expert in enumerate(tensor.detach()):
            for part, value in zip(parts, expert.chunk(len(parts)), strict=True):
                named[f"{owner}.{index}.{part}_proj.weight"] = value
    return named


def routes(input_ids):
    """(token, layer, expert), at random, and another for each row."""
    generator = torch.Generator().manual_seed(int(input_ids.sum()))
    return torch.rand(len(input_ids), LAYERS, EXPERTS, generator=generator).argsort()[..., :CHOSEN]


def with_routes(row):
    from verl.trainer.ppo.padding_utils import build_padding_routed_experts

    recorded = routes(row["input_ids"]).to(torch.int16)
    is_padding = not row["response_mask"].any()
    return {**row, "routed_experts": build_padding_routed_experts(recorded, len(recorded)) if is_padding else recorded}


@contextlib.contextmanager
def replaying_routes(model):
    """The model takes each row's ``routes``, and weighs them by its own router."""
    row = {}

    def replace(layer, router, inputs, output):
        logits, chosen = output[0], row["routes"][:, layer]
        return logits, logits.gather(1, chosen).softmax(-1), chosen

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda _, inputs: row.update(routes=routes(inputs[0][0]))))
        for index, layer in enumerate(model.model.layers):
            hooks.enter_context(layer.mlp.gate.register_forward_hook(partial(replace, index)))
        yield
