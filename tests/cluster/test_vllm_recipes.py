"""Each recipe, through verl's launch of a server, into vLLM's own config code. ``scripts/cluster_versions.sh``."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm", reason="runs under scripts/cluster_versions.sh")

from harness.episodes import TOKENIZER
from hydra import compose, initialize_config_dir
from transformers import Qwen3Config, Qwen3MoeConfig
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform

FOLDER = Path(__file__).parents[2] / "recipes"
RECIPES = sorted(path.stem for path in FOLDER.glob("*.yaml"))
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "max_position_embeddings")
MODELS = {
    "Qwen/Qwen3-4B-Base": (36, 2560, 9728, 32, 32768),
    "Qwen/Qwen3-8B-Base": (36, 4096, 12288, 32, 32768),
    "Qwen/Qwen3-14B-Base": (40, 5120, 17408, 40, 32768),
    "Qwen/Qwen3-14B": (40, 5120, 17408, 40, 40960),
    "Qwen/Qwen3-30B-A3B-Base": (48, 2048, 6144, 32, 32768),
    "Qwen/Qwen3-32B": (64, 5120, 25600, 64, 40960),
}


class Server(vLLMHttpServer):
    """verl's server without Ray. It stops where it would start the engine, which needs a GPU."""

    def __init__(self, config):
        self.config, self.model_config = self._init_config(config.rollout), self._init_model_config(config.model)
        self._validate_configs()
        self.replica_rank, self.node_rank, self.nnodes, self._disaggregation_role = 0, 0, 1, "null"
        self.profiler_controller = SimpleNamespace(check_enable=lambda: False)

    async def run_server(self, args):
        self.vllm_config = AsyncEngineArgs.from_cli_args(args).create_engine_config()


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setattr(current_platform, "device_type", "cuda")
    monkeypatch.setattr(current_platform, "is_sleep_mode_available", lambda: True)

    def run(recipe, *overrides):
        with initialize_config_dir(str(FOLDER), version_base=None):
            config = compose(recipe, ["hydra.searchpath=[pkg://verl.trainer.config]", *overrides])
        model = config.actor_rollout_ref.model
        is_moe = config.parallel.expert > 1
        (Qwen3MoeConfig if is_moe else Qwen3Config)(
            **dict(zip(SIZES, MODELS[model.path], strict=True)),
            architectures=["Qwen3MoeForCausalLM" if is_moe else "Qwen3ForCausalLM"],
            num_key_value_heads=4 if is_moe else 8,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
            dtype="bfloat16",
        ).save_pretrained(tmp_path)
        TOKENIZER.save_pretrained(tmp_path)
        model.path = str(tmp_path)
        server = Server(config.actor_rollout_ref)
        asyncio.run(server.launch_server())
        return config, server.vllm_config

    return run


@pytest.mark.parametrize("recipe", RECIPES)
def test_vllm_accepts_a_recipe_and_has_a_position_for_each_token(launch, recipe):
    config, vllm_config = launch(recipe)
    model = vllm_config.model_config
    assert model.max_model_len >= config.data.max_prompt_length + config.data.max_response_length
    assert model.hf_config.max_position_embeddings >= model.max_model_len  # the length of the RoPE table
    assert model.hf_config.rope_parameters == {"rope_type": "default", "rope_theta": 1e6}  # as in the trainer
    assert vllm_config.parallel_config.tensor_parallel_size == config.parallel.rollout


def test_vllm_refuses_a_length_that_only_override_config_allows(launch):
    with pytest.raises(ValueError, match=r"max_model_len \(69632\) is greater than .*40960"):
        launch("qwen3_32b_swe", "~actor_rollout_ref.rollout.engine_kwargs.vllm.hf_overrides")
