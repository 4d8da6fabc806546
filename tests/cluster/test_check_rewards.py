"""``verl-ext check`` refuses a job that would train on another reward, or stop at a name that verl doesn't know."""

import asyncio
import contextlib
import re
from types import SimpleNamespace

import pytest
from harness.checking import assert_passes, assert_refused, check, job  # noqa: F401
from harness.settings import ACTOR, MODEL, ROLLOUT, compose_config
from omegaconf import OmegaConf

from verl_ext.plugin.checks.names import name_findings
from verl_ext.plugin.checks.rewards import reward_findings

# ruff: noqa: F811
FUNCTION, OVERLONG = "reward.custom_reward_function", "reward.reward_kwargs.overlong_buffer_cfg"
DAPO = {f"{OVERLONG}.{key}": value for key, value in dict(enable=True, len=64, penalty_factor=1, log=False).items()}
DAPO |= {"reward.reward_kwargs.max_resp_len": 512, "reward.reward_manager.name": "dapo"}


@pytest.fixture(scope="module")
def changed():
    """verl's config with some keys changed, which is quicker than composing it again."""
    base = compose_config()
    OmegaConf.set_struct(base, False)
    dotlist = lambda changes: [f"{key}={value}" for key, value in changes.items() if value is not None]  # noqa: E731
    return lambda changes: OmegaConf.merge(base, OmegaConf.from_dotlist(dotlist(changes)))


def texts(findings):
    return "\n".join(f"{type(each).__name__}: {each.text}" for each in findings)


def test_ignored_reward_keys_are_refused_with_overrides_that_work_in_their_place(job, tmp_path):
    (tmp_path / "mine.py").write_text("def compute_score(**_): return 1")
    legacy = [
        f"+{key.replace('reward.', 'reward_model.', 1)}={value}" for key, value in DAPO.items() if "kwargs" in key
    ]
    result = job("custom_reward_function.path=mine.py reward_model.reward_manager=dapo", *legacy)
    assert_refused(result, "ignores custom_reward_function.path", f" {FUNCTION}.path=mine.py", "manager.name=dapo")
    assert "Reward: dapo manager, mine.py" in assert_passes(job(re.search("their place: (.*)", result[1])[1]))


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"reward_model.enable": True, "reward_model.model.path": "judge"}, "reward.reward_model.model_path=judge"),
        ({"sandbox_fusion.url": "there"}, "place: reward.sandbox_fusion.url=there"),
        ({"reward_model.enable": False, "reward_model.reward_manager": "naive"}, None),
        ({"reward_model.rollout.name": "vllm", "reward_model.num_workers": 2}, None),
        ({"custom_reward_function.path": "pkg://mine", f"{FUNCTION}.path": "pkg://mine"}, None),
    ],
)
def test_an_ignored_key_is_refused_only_if_it_would_change_the_reward(changed, changes, remedy):
    said = texts(reward_findings(changed(changes)))
    assert remedy in said if remedy else not said


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({f"{OVERLONG}.len": 512}, None),
        ({f"{OVERLONG}.len": 4096, f"{OVERLONG}.enable": False}, None),
        ({f"{OVERLONG}.len": 4096}, "len=4096 must be from 1 to reward.reward_kwargs.max_resp_len=512"),
        ({f"{OVERLONG}.len": 0}, "len=0 must be from 1"),
        ({"reward.reward_kwargs.max_resp_len": None}, "Add +reward.reward_kwargs.max_resp_len."),
        *(({f"{OVERLONG}.{key}": None}, f"Add +{OVERLONG}.{key}.") for key in ("enable", "penalty_factor", "log")),
    ],
)
def test_overlong_settings_are_refused_just_where_verls_manager_fails(changed, changes, words):
    import numpy
    import torch
    from verl import DataProto
    from verl.experimental.reward_loop.reward_manager import DAPORewardManager

    config = changed(DAPO | changes)
    said = texts(reward_findings(config))
    assert words in said if words else not said

    async def grade():
        tensors = {name: torch.ones(1, 4, dtype=torch.long) for name in ("responses", "attention_mask")}
        others = {"data_source": numpy.array(["sums"]), "reward_model": numpy.array([{"ground_truth": "7"}])}
        manager = DAPORewardManager(config, SimpleNamespace(decode=lambda *_, **__: "7"), lambda **_: 1.0)
        await manager.run_single(DataProto.from_dict(tensors, others))

    with pytest.raises((AssertionError, AttributeError)) if words else contextlib.nullcontext():
        asyncio.run(grade())


def test_an_overlong_penalty_that_the_manager_never_reads_is_refused(changed):
    assert "name=dapo" in texts(reward_findings(changed(DAPO | {"reward.reward_manager.name": "naive"})))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def compute_score(:", "Python can't load"),
        ("return 1", "'return' outside function"),
        ("def score():\n    def compute_score(): ...", "name=compute_score is not in {}, which defines score."),
        ("print(compute_score)", "which defines no function"),
        ("import on_the_nodes_alone\nasync def compute_score(): ...", None),
        ("from elsewhere import grade as compute_score", None),
        ("from elsewhere import *", None),
        ("if True:\n    compute_score = print", None),
    ],
)
def test_a_reward_file_must_compile_and_hold_its_function(changed, tmp_path, source, words):
    (path := tmp_path / "mine.py").write_text(source)
    said = texts(reward_findings(changed({f"{FUNCTION}.path": path})))
    assert words.format(path) in said if words else not said


def test_every_misspelt_name_is_refused_with_the_nearest_that_verl_knows(job):
    misspelt = {
        f"{ACTOR}.policy_loss.loss_mode=gpso": "gspo",
        "algorithm.adv_estimator=grpoo": "grpo",
        "trainer.logger=[console,wanb]": "wandb",
        "reward.reward_manager.name=DAPO_": "",
        f"{ROLLOUT}.name=vlm": "vllm",
        "trainer.v1.trainer_mode=colocated_async": "colocate_async",
        f"{ROLLOUT}.agent.default_agent_loop=tools_agent": "tool_agent",
    }
    result = job(f"{ACTOR}.kl_loss_type=lowvar {ACTOR}.loss_agg_mode=token_mean", *misspelt)
    assert_refused(result, "kl_loss_type=lowvar", "Invalid loss_agg_mode: token_mean")
    for override, meant in misspelt.items():
        assert re.search(f"{override.partition('=')[0]} names .*{meant and f'Did you mean {meant}'}", result[1])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (f"{MODEL}.external_lib", "{}"),
        ("ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES", "json,{}"),
        (f"{FUNCTION}.path", "{}.py"),
    ],
)
def test_a_name_that_the_users_code_registers_is_not_refused(changed, tmp_path, monkeypatch, key, value):
    from verl.trainer.ppo import core_algos

    monkeypatch.setattr(core_algos, "POLICY_LOSS_REGISTRY", dict(core_algos.POLICY_LOSS_REGISTRY))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def said(module, loss):
        return texts(name_findings(changed({key: value.format(module), f"{ACTOR}.policy_loss.loss_mode": loss})))

    (tmp_path / f"{tmp_path.name}.py").write_text(
        f"from {core_algos.__name__} import register_policy_loss as add\nadd('mine')(id)"
    )
    assert said("on_the_nodes_alone", "mine").startswith("Caution")
    assert said(tmp_path.name, "mine") == ""
    assert said(tmp_path.name, "mien").startswith("Refusal")
