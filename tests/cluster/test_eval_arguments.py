"""The config that ``verl-ext eval`` hands to verl. ``tests/trainer/test_eval.py`` runs it."""

from pathlib import Path

import pytest
from harness.checking import RECIPES, recipe
from harness.settings import ACTOR, MODEL, ROLLOUT

from verl_ext.cli import main
from verl_ext.commands.eval.arguments import eval_arguments, one_config
from verl_ext.errors import ExtError
from verl_ext.plugin.checks.examine import examine

SUITE, OUT = Path("/suite.parquet"), Path("/out")


def config_of(*overrides, model="Qwen/Qwen3-8B", samples=None):
    return one_config(eval_arguments(str(model), [SUITE], samples, OUT, False, overrides))


def sampling(config):
    rollout = config.actor_rollout_ref.rollout
    return rollout.prompt_length, rollout.response_length, rollout.val_kwargs.n, rollout.val_kwargs.temperature


@pytest.mark.parametrize(
    ("overrides", "samples", "expected"),
    [
        ([], None, (2048, 8192, 8, 1)),
        (["--config-path=config", "--config-name=ppo_megatron_trainer.yaml"], 4, (2048, 8192, 4, 1)),
        (recipe("qwen3_8b_math"), None, (2048, 16384, 16, 1)),
        ([*recipe("qwen3_14b_swe"), "ext=both", "data.max_response_length=99"], 2, (4096, 99, 2, 1)),
    ],
)
def test_a_recipes_lengths_and_sampling_stay_unless_they_are_overridden(overrides, samples, expected):
    config = config_of(*overrides, samples=samples)
    assert sampling(config) == expected
    assert examine(config)[0]["This run"] == "only validates"


def test_a_users_recipe_needs_no_ext_and_keeps_values_that_equal_verls_defaults(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [ppo_trainer, _self_]\ndata: {max_response_length: 512}\n")
    config = config_of("--config-dir", str(tmp_path), "-cn", "mine", "ext.swe.network=true")
    assert sampling(config) == (512, 512, 1, 0)
    assert (config.ext.name, config.ext.swe.network, config.reward.custom_reward_function.path) == ("none", True, None)


def test_a_training_runs_own_overrides_neither_train_nor_touch_its_files_nor_replace_the_model(tmp_path):
    whole = tmp_path / "global_step_3" / "actor" / "huggingface"
    whole.mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (whole / name).touch()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    folders = [f"trainer.{key}={tmp_path}" for key in ("default_local_dir", "validation_data_dir")]
    switches = ["trainer.val_before_train=false", "trainer.resume_mode=auto", "trainer.del_local_ckpt_after_load=true"]
    config = config_of(*folders, *switches, f"{MODEL}.path=the/base", "data.val_files=other.parquet", model=tmp_path)
    trainer = config.trainer
    assert trainer.val_only and trainer.val_before_train and not trainer.del_local_ckpt_after_load
    assert Path(trainer.default_local_dir).parent == Path(trainer.validation_data_dir).parent == OUT
    assert (config.actor_rollout_ref.model.path, trainer.resume_mode) == (str(whole), "disable")
    assert config.data.val_files == [str(SUITE)]


def test_shards_are_loaded_into_the_recipes_model(tmp_path):
    checkpoint = tmp_path / "global_step_3"
    (checkpoint / "actor").mkdir(parents=True)
    config = config_of(*recipe("qwen3_4b_math"), model=checkpoint)
    assert config.actor_rollout_ref.model.path == "Qwen/Qwen3-4B-Base"
    assert config.trainer.resume_from_path == str(checkpoint)
    with pytest.raises(ExtError, match="holds shards"):
        config_of(model=checkpoint)
    with pytest.raises(ExtError, match="resume_from_path"):
        config_of(f"trainer.resume_from_path={checkpoint}")


def test_flags_and_overrides_may_stand_anywhere(monkeypatch):
    calls = []
    monkeypatch.setattr("verl_ext.commands.eval.command.run_eval", lambda *arguments: calls.append(arguments))
    words = f"-cd {RECIPES} layout=fsdp model a.parquet {ROLLOUT}.n=2 -k 3 b.parquet --config-name=x ~{ACTOR}.y"
    assert main(["eval", *words.split()]) == 0
    overrides = [f"--config-dir={RECIPES}", "--config-name=x", "layout=fsdp", f"{ROLLOUT}.n=2", f"~{ACTOR}.y"]
    ((model, suite, samples, _, _, passed),) = calls
    assert (model, suite, samples) == ("model", [Path("a.parquet"), Path("b.parquet")], 3)
    assert sorted(passed) == sorted(overrides)
