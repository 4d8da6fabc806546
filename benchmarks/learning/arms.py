"""The settings that the benchmark compares."""

from dataclasses import dataclass, field
from typing import Any

from learning.protocol import GROUP, PROMPTS
from verl_ext.choices import CHOICES, configure
from verl_ext.config import ExtConfig


@dataclass(frozen=True)
class Arm:
    ext: dict[str, Any] = field(default_factory=dict)
    """Keys under ``ext.``, dotted."""
    filter_groups: bool = False
    prompts: int = PROMPTS
    group: int = GROUP

    @property
    def share(self) -> float:
        """The share of generation at which it is tuned."""
        return self.ext.get("auto.generation_share", 0.5)

    def config(self, seed: int) -> ExtConfig:
        return configure("none", {**self.ext, "seed": seed})


# Both papers leave out the rows without advantage, so their arms do too. Runs are short, so replay starts at once.
_SKIP = {"skip_zero_advantage": True, "skip_unused_passes": True}
_REPLAY = {**_SKIP, "replay.enable": True, "replay.warmup_steps": 0}
_PREFIX = {**_SKIP, "prefix.enable": True}

STOCK = "grpo"
ARMS = {
    STOCK: Arm(),
    "filter": Arm(filter_groups=True),
    "skip": Arm(_SKIP),
    "thin": Arm(CHOICES["thin"]),
    "thin_gate": Arm(CHOICES["thin_gate"]),
    "both": Arm(_REPLAY | _PREFIX),
    "replay": Arm(_REPLAY),
    "naive_replay": Arm(_REPLAY | CHOICES["naive_replay"]),
    "prefix": Arm(_PREFIX),
    "fixed_ratio": Arm(_PREFIX | CHOICES["fixed_ratio"]),
    "hard_only": Arm(_PREFIX | CHOICES["hard_only"]),
}
_WHOLE = {**_SKIP, "keep_denominator": True}
_MILD = {**_WHOLE, "prompts.enable": True, "prompts.rest_below": 0.02, "prompts.max_rest": 2}
ARMS |= {
    "whole": Arm(_WHOLE),
    "mild": Arm(_MILD),
    "mild_thin": Arm(_MILD | {"majority_ratio": 1.0}),
    "mild_replay": Arm(_MILD | _REPLAY | {"replay.ratio": 0.5, "replay.decay": 0.5}),
    "memory": Arm(_WHOLE | {"prompts.enable": True}),
    "pilots": Arm(_MILD | {"prompts.pilot": 4}),
    "mild_fours": Arm(_MILD, prompts=32, group=4),
}
MAIN_ARMS = [STOCK, "filter", "skip", "thin", "both"]
"""Those that run on every task. The others run on ``chains``."""
