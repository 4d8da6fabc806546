"""The driver's side of ``ext.reuse_log_probs``: where it leaves the gradient alone, and which rows need a pass."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_ext.config import ExtConfig
from verl_ext.core.update.layout import Grid
from verl_ext.plugin.checks.loss_terms import rollouts_give_entropy
from verl_ext.plugin.checks.preflight import bypasses_old_log_probs

_NOISE = re.compile("dropout|pdrop|layerdrop|jitter")


def obstacle(config: DictConfig, ext: ExtConfig, model: Mapping[str, Any], is_stock: bool) -> str | None:
    """Why every trained row needs its pass. ``model`` is the model's own config."""
    parts, actor = config.actor_rollout_ref, config.actor_rollout_ref.actor
    routing = OmegaConf.select(actor, f"{actor.strategy}.router_replay.mode")
    noise = next(_noise({"own": model, "verl": OmegaConf.to_container(parts)}), None)
    obstacles = {
        "it needs skipping and ext.skip_unused_passes": not (ext.leaves_rows_out and ext.skip_unused_passes),
        "bypass mode has no pass": bypasses_old_log_probs(config),
        "the replay pool keeps the old log-probs": ext.replay.enable,
        f"ppo_epochs={actor.ppo_epochs} trains on the first mini-batch again": actor.ppo_epochs > 1,
        "router replay records its routes in the pass": routing == "R2",
        f"{noise} makes the update's forward pass differ": noise,
        "the adapter may have dropout": parts.model.lora_adapter_path,
        "rejection sampling or actor/entropy needs the pass": not rollouts_give_entropy(config),
        "this job's trainer or workers may read them earlier": not is_stock,
    }
    return next((text for text, is_so in obstacles.items() if is_so), None)


def _noise(section: Mapping) -> Iterator[str]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _noise(value)
        elif _NOISE.search(str(name)) and isinstance(value, float) and value:
            yield f"{name}={value}"


def later_rows(places: Sequence[str | None], grid: Grid, shuffles: bool) -> list[str]:
    """Those that may come after an optimizer step."""
    size = len(places) // grid.cells
    is_unknown = shuffles and grid.mini_batches > 1
    return [key for index, key in enumerate(places) if key and (is_unknown or index // size % grid.mini_batches)]
