"""The model's sizes, from its ``config.json`` alone."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_ext.errors import ExtError

POSITIONS = "max_position_embeddings"
_SHAPE = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_QWEN3_KEYS = (*_SHAPE, "hidden_size", "intermediate_size", "tie_word_embeddings")
_EXPERT_KEYS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
_QWEN3 = {
    "4B": (36, 32, 8, 2560, 9728, True),
    "8B": (36, 32, 8, 4096, 12288),
    "14B": (40, 40, 8, 5120, 17408),
    "32B": (64, 64, 8, 5120, 25600),
    "30B-A3B": (48, 32, 4, 2048, 6144, False, 128, 8, 768),
}
_KNOWN = {
    f"Qwen/Qwen3-{size}{kind}": {"hidden_act": "silu", "head_dim": 128, "vocab_size": 151_936, POSITIONS: positions}
    | dict(zip(_QWEN3_KEYS + _EXPERT_KEYS, sizes, strict=False))
    for size, sizes in _QWEN3.items()
    for kind, positions in (("", 40_960), ("-Base", 32_768))
}


@dataclass(frozen=True)
class Widths:
    """Of a transformer with gated MLPs or experts. ``in_layers`` counts the parameters outside the experts."""

    layers: int
    cached_layers: int
    hidden: int
    head: int
    queries: int
    keys: int
    vocabulary: int
    inner: int
    """Of one MLP or expert."""
    routes: int
    """The experts that a token visits."""
    in_layers: int
    in_experts: int
    in_embeddings: int

    @property
    def parameters(self) -> int:
        return self.in_layers + self.in_experts + self.in_embeddings

    def activations(self, recomputed: Collection[str] = ()) -> int:
        """The bytes that a layer keeps for a token, in bf16 with flash attention, but for Megatron's named modules."""
        norms = (4 if "layernorm" in recomputed else 8) * self.hidden
        mlp = 6 * self.inner * ("mlp" not in recomputed)
        if self.routes:
            expert = (4 if "moe_act" in recomputed else 6) * self.inner + 2 * self.hidden
            mlp = self.routes * expert * ("moe" not in recomputed)
        return norms + 6 * (self.queries + self.keys) + mlp


@dataclass(frozen=True)
class ModelSizes:
    stored: Mapping[str, Any]
    """The model's ``config.json``. It is empty if that can't be found from here."""
    overrides: Mapping[str, Any]
    """What verl changes in it. A rollout server reads the file for itself, and never sees these."""

    @property
    def shape(self) -> dict[str, int] | None:
        """Layers, heads and KV heads."""
        values = self.changed_by(self.overrides)
        values.setdefault("num_key_value_heads", values.get("num_attention_heads"))
        return {key: values[key] for key in _SHAPE} if all(values.get(key) for key in _SHAPE) else None

    @property
    def positions(self) -> int | None:
        return self.changed_by(self.overrides).get(POSITIONS)

    @property
    def experts(self) -> int:
        values = self.changed_by(self.overrides)
        return values.get("num_experts") or values.get("num_local_experts") or values.get("n_routed_experts") or 0

    @cached_property
    def widths(self) -> Widths | None:
        """None for a model of another build, such as one with latent attention or with quantized weights."""
        values, experts = self.changed_by(self.overrides), self.experts
        inner = (experts and values.get("moe_intermediate_size")) or values.get("intermediate_size")
        hidden, vocabulary = values.get("hidden_size"), values.get("vocab_size")
        is_usual = values.get("hidden_act") == "silu" and not (
            values.get("kv_lora_rank") or "quantization_config" in self.stored
        )
        if not (is_usual and self.shape and hidden and vocabulary and isinstance(inner, int)):
            return None
        layers, heads, kv_heads = self.shape.values()
        head = values.get("head_dim") or hidden // heads
        mlps = 3 * hidden * inner * (layers - values.get("first_k_dense_replace", 0))
        return Widths(
            *(layers, (values.get("layer_types") or ["full_attention"] * layers).count("full_attention") or layers),
            *(hidden, head, heads * head, kv_heads * head, vocabulary, inner),
            routes=experts and values.get("num_experts_per_tok", 1),
            in_layers=2 * layers * hidden * head * (heads + kv_heads) + (0 if experts else mlps),
            in_experts=experts * mlps,
            in_embeddings=vocabulary * hidden * (1 if values.get("tie_word_embeddings") else 2),
        )

    def describe(self) -> str:
        if self.shape is None:
            return "NOT CHECKED: " + ("its config.json gives no sizes" if self.stored else "no config.json")
        positions = f", {self.positions:,} positions" if self.positions else ""
        experts = f", {self.experts} experts" if self.experts else ""
        return "{} layers, {} heads, {} KV heads".format(*self.shape.values()) + experts + positions

    def changed_by(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The language model's values, which a multimodal model keeps in a section."""
        return {
            **(self.stored.get("text_config") or self.stored),
            **(overrides.get("text_config") or {}),
            **overrides,
        }


def read_sizes(model: DictConfig) -> ModelSizes:
    overrides: Any = OmegaConf.to_container(model.override_config, resolve=True)
    name = str(model.hf_config_path or model.path)
    return ModelSizes(_KNOWN.get(name) or _stored_config(name), overrides.get("model_config", overrides))


def is_hub_name(name: str) -> bool:
    return name.count("/") <= 1 and not name.startswith(("/", ".", "~")) and not os.path.exists(name)


def _stored_config(name: str) -> dict[str, Any]:
    from transformers import PretrainedConfig

    try:
        return PretrainedConfig.get_config_dict(name)[0]
    except (OSError, TypeError, ValueError) as error:
        if os.path.isfile(os.path.join(name, "config.json")):
            raise ExtError(f"Can't read the model's config.json: {error}") from None
        return {}
