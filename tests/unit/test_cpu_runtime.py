import random
from pathlib import Path

import pytest
import torch
from harness.settings import ACTOR, compose_config
from transformers import Qwen3Config, Qwen3ForCausalLM

from verl_ext.cpu.launch import cpu_arguments, cpu_environment
from verl_ext.cpu.sampling import Request, generate, sampling_log_probs


def request(prompt=(1,), max_tokens=1, seed=0, **settings):
    return Request(list(prompt), max_tokens, random.Random(seed), **settings)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=2, head_dim=8)
    return Qwen3ForCausalLM(Qwen3Config(vocab_size=8, num_hidden_layers=2, initializer_range=0.3, **sizes)).eval()


def test_each_row_gets_its_own_temperature_top_k_and_top_p():
    cases = [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ]
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]] * len(cases)).log()
    found = sampling_log_probs(logits, [request(**settings) for settings, _ in cases]).exp()
    torch.testing.assert_close(found, torch.tensor([expected for _, expected in cases]))


def test_samples_follow_the_distribution(model):
    requests = [request(seed=seed, top_k=4) for seed in range(4000)]
    generate(model, requests, aborted=lambda: False)
    expected = sampling_log_probs(model(torch.tensor([[1]])).logits[:, -1], requests[:1]).exp()[0]
    shares = torch.tensor([each.token_ids[0] for each in requests]).bincount(minlength=8) / len(requests)
    torch.testing.assert_close(shares, expected, atol=0.025, rtol=0)


def test_a_ragged_batch_has_the_log_probs_of_each_sequence_alone(model):
    requests = [request(range(1, 2 + seed), 3 + seed, seed, stop_ids={0}) for seed in range(6)]
    generate(model, requests, aborted=lambda: False)
    assert len({len(each.token_ids) for each in requests}) > 1
    for each in requests:
        assert 0 not in each.token_ids[:-1] and (each.token_ids[-1] == 0 or len(each.token_ids) == each.max_tokens)
        logits = model(torch.tensor([each.prompt_ids + each.token_ids])).logits[0, len(each.prompt_ids) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(each.token_ids)), each.token_ids]
        assert each.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_abort_keeps_the_tokens_so_far(model):
    running = request(max_tokens=9)
    generate(model, [running], aborted=lambda: len(running.token_ids) == 2)
    assert (len(running.token_ids), running.finished) == (2, False)


def test_the_users_overrides_win():
    attention = "+actor_rollout_ref.model.override_config.attn_implementation=eager"
    config = compose_config("trainer.n_gpus_per_node=2", f"{ACTOR}.ppo_micro_batch_size_per_gpu=3", attention)
    assert (config.trainer.n_gpus_per_node, config.actor_rollout_ref.actor.use_dynamic_bsz) == (2, False)
    assert config.actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu == 3
    assert config.actor_rollout_ref.model.override_config.attn_implementation == "eager"


def test_hydras_flags_come_before_all_overrides():
    arguments = cpu_arguments(["a=~/x", "--config-name", "mine", "b=2"])
    assert arguments[:2] == ["--config-name", "mine"] and arguments[-2:] == [f"a={Path.home()}/x", "b=2"]


def test_the_private_home_mirrors_the_real_one_and_loses_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "home" / "data").mkdir(parents=True)
    with cpu_environment() as environment:
        home = Path(environment["HOME"])
        assert (home / "ray_bootstrap_config.yaml").read_text() == "{}\n"
        (home / "data" / "written").touch()
    assert not home.exists()
    assert [path.name for path in (tmp_path / "home").rglob("*")] == ["data", "written"]
    with cpu_environment() as environment:
        checkpoint = Path(environment["HOME"], "checkpoint")
        checkpoint.touch()
    assert checkpoint.exists() and str(checkpoint.parent) in capsys.readouterr().err
