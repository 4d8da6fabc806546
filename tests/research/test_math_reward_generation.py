"""What the reward worker tells the math reward. tests/trainer/test_cut_off.py shows it through the trainer."""

import asyncio
import sys
from types import SimpleNamespace

import numpy
import pytest
import torch
from harness.settings import MODEL, ROLLOUT, compose_config
from transformers import GenerationConfig, Qwen3Config

from verl_ext.commands.demo.model import byte_tokenizer
from verl_ext.plugin.workers.generation import GenerationReader, telling_generation
from verl_ext.tasks import math_reward
from verl_ext.tasks.math.text import GENERATION

OTHER_STOP, STOP, WORD = 0, 2, 70


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = Qwen3Config(max_position_embeddings=30, architectures=["Qwen3ForCausalLM"])
    for part in (byte_tokenizer(), model, GenerationConfig(eos_token_id=[OTHER_STOP, STOP])):
        part.save_pretrained(folder)
    return lambda *overrides: compose_config(f"{MODEL}.path={folder}", "data.max_response_length=4", *overrides)


def test_a_response_is_cut_off_if_it_fills_its_room_without_a_stop_token(config):
    reader = GenerationReader(config())

    def cut_off(response, prompt_length=5):
        return reader.read([WORD] * prompt_length, response)["cut_off"]

    assert cut_off([WORD] * 4) and cut_off([STOP, WORD, WORD, WORD]) and cut_off([WORD] * 2, prompt_length=28)
    assert not cut_off([WORD] * 3 + [STOP]) and not cut_off([WORD] * 3 + [OTHER_STOP])
    assert not cut_off([WORD] * 3)  # as at a stop string
    assert GenerationReader(config(f"{ROLLOUT}.max_model_len=8")).read([WORD] * 5, [WORD] * 3)["cut_off"]


def test_thinking_is_open_only_if_the_prompt_ends_with_its_tag(config):
    reader = GenerationReader(config())
    prompts = ["a<think>\n", "a<think>\n\n</think>\n\n", "Use <think><|im_end|>\n<|im_start|>a", "a"]
    assert [reader.read(byte_tokenizer().encode(each), [STOP])["thinking"] for each in prompts] == [1, 0, 0, 0]


@pytest.mark.parametrize(("path", "is_told"), [("mine.py", False), (None, False), (math_reward.__file__, True)])
def test_a_worker_that_has_not_loaded_the_math_reward_gets_its_row_as_it_was(config, monkeypatch, path, is_told):
    async def compute_score(worker, data):
        return data.non_tensor_batch["extra_info"].tolist()

    from verl import DataProto

    monkeypatch.delitem(sys.modules, math_reward.__name__)
    worker = SimpleNamespace(config=config(f"reward.custom_reward_function.path={path or 'null'}"))
    tokens = {"prompts": torch.tensor([[WORD]]), "responses": torch.tensor([[WORD] * 4])}
    columns = {"prompt_len": [1], "response_len": [4], "extra_info": [{"index": 3}]}
    data = DataProto.from_dict(tokens, {name: numpy.array(each) for name, each in columns.items()})
    facts = {GENERATION: {"cut_off": True, "thinking": False}} if is_told else {}
    assert asyncio.run(telling_generation(compute_score)(worker, data)) == [{"index": 3, **facts}]
