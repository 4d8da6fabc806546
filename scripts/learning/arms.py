"""The settings that the benchmark compares."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import OmegaConf

from verl_ext.config import ExtConfig, parse_config


@dataclass(frozen=True)
class Arm:
    ext: dict[str, Any] = field(default_factory=dict)
    """Keys under ``ext.``, dotted."""
    ppo_epochs: int = 1
    filter_groups: bool = False

    def config(self, seed: int) -> ExtConfig:
        nested = OmegaConf.create({"seed": seed})
        for key, value in self.ext.items():
            OmegaConf.update(nested, key, value)
        return parse_config(OmegaConf.to_container(nested))  # type: ignore[arg-type]
