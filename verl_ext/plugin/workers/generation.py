"""Tells the math reward whether a response was cut off, and whether its prompt opened a thinking block.

verl's vLLM server reports the stop reason "completed" both at a stop token and at the length limit, and its agent loops
drop even that. So the reason is read from the tokens, by the server's own limits. They include any replayed prefix.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy
from omegaconf import OmegaConf

from verl_ext.tasks.math.text import GENERATION

_MATH_REWARD = "verl_ext.tasks.math_reward"
_PROMPT_TAIL = 16


class GenerationReader:
    def __init__(self, config: Any) -> None:
        from verl.utils.config import omega_conf_to_dataclass
        from verl.workers.rollout.utils import get_max_position_embeddings

        rollout, model = config.actor_rollout_ref.rollout, omega_conf_to_dataclass(config.actor_rollout_ref.model)
        context = rollout.max_model_len or get_max_position_embeddings(model.hf_config)
        context = min(context, OmegaConf.select(rollout, "engine_kwargs.vllm.max_model_len") or context)
        self._longest_response = rollout.response_length
        self._longest_sequence = min(context, rollout.prompt_length + rollout.response_length)
        self._tokenizer = model.tokenizer
        ends = getattr(model.generation_config, "eos_token_id", None)
        self._stop_tokens = {model.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    def read(self, prompt: Sequence[int], response: Sequence[int]) -> dict[str, bool]:
        is_full = len(response) >= min(self._longest_response, self._longest_sequence - len(prompt))
        # Decoded as verl decodes the response: if the tags are special tokens, the reward can't see the closing one.
        opening = self._tokenizer.decode(prompt[-_PROMPT_TAIL:], skip_special_tokens=True)
        return {
            "cut_off": is_full and self._stop_tokens.isdisjoint(response[-1:]),
            "thinking": opening.rstrip().endswith("<think>"),
        }


def _has_math_reward(config: Any) -> bool:
    """Whether this reward worker has loaded it: by its name, through a reward of the user's, or as a file."""
    path = str(config.reward.custom_reward_function.path)
    return _MATH_REWARD in sys.modules or path.endswith(f"{_MATH_REWARD.replace('.', '/')}.py")


def telling_generation(compute_score: Callable) -> Callable:
    """The reward worker has its own copy of a row, so nothing that is added here is stored."""

    @functools.wraps(compute_score)
    async def tell_and_compute(worker: Any, data: Any) -> Any:
        columns = data.non_tensor_batch
        if _has_math_reward(worker.config) and "response_len" in columns:  # as in every row from an agent loop
            if not hasattr(worker, "verl_ext_reader"):
                worker.verl_ext_reader = GenerationReader(worker.config)
            prompt = data.batch["prompts"][-1, : columns["prompt_len"][-1]].tolist()
            response = data.batch["responses"][-1, : columns["response_len"][-1]].tolist()
            facts = {GENERATION: worker.verl_ext_reader.read(prompt, response)}
            infos = columns.get("extra_info", [None] * len(data))
            columns["extra_info"] = numpy.array([{**(each or {}), **facts} for each in infos])
        return await compute_score(worker, data)

    return tell_and_compute
