"""Downloads a run's models into the Hugging Face cache from one process, before every rank would."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from omegaconf import DictConfig

logger = logging.getLogger(__name__)


def fetch_weights(config: DictConfig, has_critic: bool = False) -> None:
    if os.environ.get("VERL_USE_MODELSCOPE", "").lower() == "true":
        return
    for name in dict.fromkeys(_model_names(config, has_critic)):
        if os.path.exists(name) or name.startswith(("/", ".", "~")) or "://" in name:
            continue
        print(f"verl_ext: fetching {name} once, for all nodes.", flush=True)
        try:
            # A repository may hold its weights in several formats. These are transformers' choices, in its order.
            for weights in ("model*.safetensors", "pytorch_model*.bin"):
                folder = snapshot_download(name, allow_patterns=[weights, "*.json"], ignore_patterns=["*/*"])
                if any(Path(folder).glob(weights)):
                    break
        except Exception as error:  # the hub's errors share no base class, and the workers may need less than this
            logger.warning(f"verl_ext: could not fetch {name}, so each worker will look for it: {error}")


def _model_names(config: DictConfig, has_critic: bool) -> Iterator[str]:
    yield config.actor_rollout_ref.model.path
    if has_critic:
        yield config.critic.model.path
    if config.reward.reward_model.enable:
        yield config.reward.reward_model.model_path
