"""A recipe's config for a run on the clock."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf, open_dict
from torch.utils.data import Dataset
from transformers import Qwen2Tokenizer, Qwen3Config

from clock.mixes import Mix
from verl_ext.overrides import quote
from verl_ext.plugin.compose import compose

RECIPES = Path(__file__).parents[2] / "recipes"


class Prompts(Dataset):
    """About as many as the recipes' training set has. No run reads them all, so no prompt rests."""

    def __init__(self, **unused: Any) -> None:
        pass

    def __len__(self) -> int:
        return 17_408

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"raw_prompt": str(index), "index": torch.tensor(index)}


def write_model(folder: Path) -> None:
    """verl wants a tokenizer and a model's config, which the clock does not use."""
    tokenizer = Qwen2Tokenizer(vocab={"a": 0, "<|endoftext|>": 1}, merges=[])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder / "model")
    Qwen3Config(architectures=["Qwen3ForCausalLM"], max_position_embeddings=40960).save_pretrained(folder / "model")


def configure(model: str, mix: Mix, overrides: Sequence[str], steps: int, folder: Path) -> DictConfig:
    """Without an ``ext=`` among ``overrides``, the job has no plugin."""
    longest, has_plugin = 2048 + mix.limit, any(each.startswith("ext=") for each in overrides)
    (config,) = compose(
        [
            *(f"--config-dir={RECIPES}", f"--config-name=qwen3_{model}_math", *([] if has_plugin else ["ext=none"])),
            *(f"data.custom_cls.path=pkg://{__name__}", "data.custom_cls.name=Prompts"),
            *("data.shuffle=false", "data.dataloader_num_workers=0"),
            f"data.max_response_length={mix.limit}",
            f"actor_rollout_ref.rollout.max_model_len={longest}",
            f"actor_rollout_ref.actor.ppo_max_token_len_per_gpu={longest}",
            f"actor_rollout_ref.model.path={quote(folder / 'model')}",
            "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
            *(f"trainer.total_training_steps={steps}", f"trainer.default_local_dir={quote(folder / 'run')}"),
            *("trainer.save_freq=-1", "trainer.test_freq=-1", "trainer.val_before_train=false"),
            *("trainer.resume_mode=disable", "trainer.logger=[]", *overrides),
        ]
    )
    OmegaConf.resolve(config)
    if not has_plugin:
        with open_dict(config):
            del config["ext"]
    return config
