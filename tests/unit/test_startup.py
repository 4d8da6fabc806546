"""Start-up checks, on verl's real config, and through the real ``main_ppo`` where the route matters."""

import json
import pickle
import re
import subprocess
import sys

import pytest
from harness.settings import ACTOR, ROLLOUT, compose_config

from verl_ext.commands.launcher import start
from verl_ext.config import defaults_by_key
from verl_ext.errors import ExtError
from verl_ext.plugin.checks import preflight

SOUND = ["algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=8"]
BYPASS = f"{ACTOR}.policy_loss.loss_mode=bypass_mode +{ACTOR}.policy_loss.rollout_correction.loss_type=reinforce"


def check(overrides):
    return preflight.check(compose_config(*SOUND, *overrides.split()))


@pytest.mark.parametrize(
    ("overrides", "key", "remedy"),
    [
        ("+ext=both ext.replay.ration=1", "ext.replay.ration", "Did you mean ext.replay.ratio?"),
        ("+ext=both +ext.replay.taumax=1", "ext.replay.taumax", "Did you mean ext.replay.tau_max?"),
        ("+ext=both ext.prefx.target=0.4", "ext.prefx.target", "Did you mean ext.prefix.target?"),
        ("+ext=both ext.replay.ratio=-1", "ext.replay.ratio=-1", "greater than 0"),
        ("+ext=both ext.replay.ratio=nan", "ext.replay.ratio=nan", "finite"),
        ("+ext=both ext.replay.tau_max=2.5", "ext.replay.tau_max=2.5", "integer"),
        ("+ext=both ext.prefix.target=50", "ext.prefix.target=50", "less than 1"),
        ("+ext=both ext.prefix.sides=harder", "ext.prefix.sides", "'both', 'hard' or 'easy'"),
        ("+ext=both ext.prefix.min_ratio=0.6", "ext.prefix.min_ratio=0.6", "Change one"),
        ("+ext=both ext.replay=false", "ext.replay=False", "+ext=prefix"),
        ("+ext.replay.ratio=1", "ext is set", "Add +ext=replay"),
        ("+ext=none trainer.use_v1=False", "trainer.use_v1=False", "trainer.use_v1=True"),
        (f"+ext=prefix {ROLLOUT}.n=3", f"{ROLLOUT}.n=3", "4 or more"),
        ("+ext=prefix ext.prefix.hard_below=0.1", "ext.prefix.hard_below=0.1", "toward 0.5"),
        ("+ext=prefix data.train_batch_size=1", "ext.prefix.max_share", "Raise"),
        (f"+ext=prefix {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm", "loss_agg_mode", "loss_scale_factor"),
        (f"+ext=prefix +{ROLLOUT}.agent.agent_loop_manager_class=queue.Queue", "agent_loop_manager_class", "Derive"),
        ("+ext=replay algorithm.adv_estimator=gae", "algorithm.adv_estimator=gae", "adv_estimator=grpo"),
        ("+ext=replay critic.enable=true", "critic.enable=True", "critic.enable=False"),
        (f"+ext=replay {ACTOR}.policy_loss.loss_mode=gpg", "loss_mode=gpg", "vanilla"),
        (f"+ext=replay {ACTOR}.policy_loss.loss_mode=dro", "loss_mode=dro", "vanilla"),
        (f"+ext=replay {BYPASS}", "loss_type=reinforce", "ppo_clip"),
        ("+ext=replay distillation.enabled=true", "distillation.enabled", "ext.replay.enable=false"),
        ("+ext=none ext.majority_ratio=1 distillation.enabled=true", "distillation", "ext.majority_ratio=null"),
        ("+ext=none ext.majority_ratio=0", "ext.majority_ratio=0", "greater than 0"),
        ("+ext=none ext.skip_unused_passes=true algorithm.use_kl_in_reward=true", "in_reward=True", "passes=false"),
        (
            "+ext=none ext.skip_unused_passes=true algorithm.rollout_correction.rollout_is_batch_normalize=true",
            "rollout_is_batch_normalize=True",
            "to false",
        ),
        ("+ext=replay ext.replay.capacity=99000 ext.replay.tau_max=null", "total_storage_size", "Raise it to 115384"),
        ("+ext=both skip.rollout_tq.enable=true", "skip.rollout_tq.enable", "False"),
        (
            "+ext=both trainer.save_freq=5 transfer_queue.backend.storage_backend=MooncakeStore",
            "storage_backend=MooncakeStore",
            "SimpleStorage",
        ),
    ],
)
def test_a_refusal_names_the_key_and_the_remedy(overrides, key, remedy):
    with pytest.raises(ExtError, match=f"{re.escape(key)}.*{re.escape(remedy)}"):
        check(overrides)


@pytest.mark.parametrize(
    ("overrides", "methods"),
    [
        (f"+ext=replay {ROLLOUT}.n=2 ext.replay.tau_max=null ext.replay.priority_exponent=0", (True, False)),
        (f"+ext=replay {BYPASS} +{ACTOR}.policy_loss.rollout_correction.rollout_is=token", (True, False)),
        (f"+ext=prefix algorithm.adv_estimator=gae {ACTOR}.policy_loss.loss_mode=gpg", (False, True)),
        ("+ext=both ext.prefix.adaptive=false ext.prefix.sides=hard", (True, True)),
        ("+ext=none ext.skip_zero_advantage=true", (False, False)),
    ],
)
def test_sound_settings_pass(overrides, methods):
    ext = check(overrides)
    assert (ext.replay.enable, ext.prefix.enable) == methods


def test_every_key_can_be_set_without_a_plus():
    overrides = [f"{key}={json.dumps(value)}" for key, value in defaults_by_key().items()]
    assert check(" ".join(["+ext=both", *overrides])) == check("+ext=none")


@pytest.mark.parametrize(
    ("override", "variables", "message"),
    [
        ("ext.replay.ration=1", {}, "verl_ext: ext.replay.ration is not a key"),
        ("trainer.use_v1=False", {}, "verl_ext: trainer.use_v1=False"),
        ("ext.seed=0", {"VERL_USE_EXTERNAL_PLUGINS": "none"}, "verl_ext: VERL_USE_EXTERNAL_PLUGINS=none"),
    ],
)
@pytest.mark.not_quick
def test_main_ppo_stops_before_ray_starts(tmp_path, monkeypatch, override, variables, message):
    monkeypatch.chdir(tmp_path)
    with open("log", "wb") as log, start([*SOUND, "+ext=both", override], True, variables, log) as process:
        assert process.wait(timeout=120) == 1
    output = (tmp_path / "log").read_text()
    assert message in output
    assert "ray init" not in output and "Traceback" not in output


def test_a_node_without_the_plugin_cannot_resolve_the_config():
    """verl's task runner unpickles the config, and resolves it before it builds a trainer."""
    program = "import pickle, sys, omegaconf; omegaconf.OmegaConf.resolve(pickle.load(sys.stdin.buffer).ext)"
    result = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(compose_config("+ext=both")), capture_output=True
    )
    assert result.returncode == 1
    assert b"verl_ext_must_be_installed_on_every_node" in result.stderr
