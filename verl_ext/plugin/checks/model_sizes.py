"""The model's sizes, from its ``config.json`` alone."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_ext.errors import ExtError

POSITIONS = "max_position_embeddings"
_SHAPE = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_QWEN3_SHAPES = {"4B": (36, 32, 8), "8B": (36, 32, 8), "14B": (40, 40, 8), "32B": (64, 64, 8)}
_KNOWN = {
    f"Qwen/Qwen3-{size}{kind}": {**dict(zip(_SHAPE, shape, strict=True)), POSITIONS: positions}
    for size, shape in _QWEN3_SHAPES.items()
    for kind, positions in (("", 40_960), ("-Base", 32_768))
}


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

    def describe(self) -> str:
        if self.shape is None:
            return "NOT CHECKED: " + ("its config.json gives no sizes" if self.stored else "no config.json")
        positions = f", {self.positions:,} positions" if self.positions else ""
        return "{} layers, {} heads, {} KV heads".format(*self.shape.values()) + positions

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
