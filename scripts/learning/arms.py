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


# Both papers leave out the rows without advantage, so their arms do too. Runs are short, so replay starts at once.
_SKIP = {"skip_zero_advantage": True}
_REPLAY = {**_SKIP, "replay.enable": True, "replay.warmup_steps": 0}
_PREFIX = {**_SKIP, "prefix.enable": True}
_THIN = {**_SKIP, "majority_ratio": 1.0, "skip_unused_passes": True}
_GATE = {**_PREFIX, "prefix.gate": True, "prefix.ema_alpha": 0.2, "prefix.cooldown_steps": 0}
_DECAY = {**_REPLAY, "replay.decay": 0.3}

ARMS = {
    "grpo": Arm(),
    "skip": Arm(_SKIP),
    "two_epochs": Arm(ppo_epochs=2),
    "dapo_filter": Arm(filter_groups=True),
    "naive_replay": Arm({**_REPLAY, "replay.priority_exponent": 0.0, "replay.tau_max": None}),
    "replay": Arm(_REPLAY),
    "fixed_ratio": Arm({**_PREFIX, "prefix.adaptive": False}),
    "hard_only": Arm({**_PREFIX, "prefix.sides": "hard"}),
    "prefix": Arm(_PREFIX),
    "both": Arm(_REPLAY | _PREFIX),
    "replay_decay": Arm(_DECAY),
    "prefix_gate": Arm(_GATE),
    "thin": Arm(_THIN),
    "thin_gate": Arm(_THIN | _GATE),
    "thin_gate_decay": Arm({**_THIN, **_GATE, **_DECAY, "replay.ratio": 0.25, "replay.priority_exponent": 2.0}),
}
