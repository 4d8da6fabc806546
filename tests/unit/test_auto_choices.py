"""What ``+ext=auto`` chooses, and when."""

import json

import numpy as np
import pytest
from harness.settings import ACTOR, ROLLOUT, compose_config

from verl_ext.choices import configure
from verl_ext.core.auto import LEAST_STEPS_BETWEEN, MEASURE_EVERY, Auto, Seconds
from verl_ext.core.price import Tokens, price
from verl_ext.errors import ExtError
from verl_ext.plugin.checks import preflight
from verl_ext.plugin.checks.cautions import cautions
from verl_ext.plugin.driver.timers import read_seconds

STOCK = Tokens(80, 100, 100)
SOUND = ["+ext=auto", "algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=8"]


def thins(auto, shares):
    """Its choice after each step. A share is that of an unthinned step, and thinning halves the time of training."""
    found = []
    for share in shares:
        auto.observe(Seconds(share, (1 - share) / (2 if auto.settings().majority_ratio else 1)))
        found.append("thinning: on" in auto.explain())
    return found


def test_the_price_of_a_step():
    assert price(STOCK, STOCK, 0.7) == pytest.approx(1)
    assert price(Tokens(40, 100, 50), STOCK, 0.7) == pytest.approx(0.7 / 2 + 0.3 * 250 / 400)


@pytest.mark.parametrize("chosen_at", [None, 0.448])
def test_fixed_costs_are_not_scaled_up_and_thinning_does_not_confirm_itself(chosen_at):
    """Generation takes 56.5 s of a stock step of 100 s. Training takes 26.1 s, and 17.4 s times the rows left."""
    auto = Auto(configure("auto"))
    auto.load_state_dict({"chosen_at": chosen_at, "shares": [chosen_at] * 8 if chosen_at else [], "steps_stood": 0})
    for _ in range(5 * MEASURE_EVERY):
        auto.observe(Seconds(56.5, 26.1 + 17.4 * (0.25 if auto.settings().majority_ratio else 0.5)))
    assert auto.metrics()["generation_share"] == pytest.approx(56.5 / 91.3) and auto.share > 0.565


def test_while_it_thins_it_measures_one_unthinned_step_in_eight():
    auto, thinned = Auto(configure("auto")), []
    thins(auto, [0.4] * 4)
    for _ in range(16):
        thinned.append(auto.metrics()["thinning"])
        thins(auto, [0.4])
    assert thinned == ([1] * 7 + [0]) * 2 and auto.metrics()["generation_share"] == pytest.approx(0.4)


@pytest.mark.parametrize(("share", "expected"), [(0.3, True), (0.49, True), (0.51, False), (0.7, False)])
def test_it_thins_only_where_training_is_the_larger_cost_and_ignores_the_first_step(share, expected):
    assert thins(Auto(configure("auto")), [1 - share, *[share] * 59]) == [False] * 3 + [expected] * 57


@pytest.mark.parametrize("share", [0.3, 0.81, 0.99])
def test_it_never_switches_replay_or_prefixes_on(share):
    thins(auto := Auto(configure("auto")), [share] * 4)
    assert not auto.settings().replay.enable and not auto.settings().prefix.enable


@pytest.mark.parametrize("seed", range(5))
def test_a_share_that_wavers_around_the_limit_changes_nothing(seed):
    shares = np.random.default_rng(seed).uniform(0.43, 0.57, 500).tolist()
    assert len(set(thins(Auto(configure("auto")), shares)[3:])) == 1


def test_it_follows_a_lasting_change_but_not_within_twenty_steps():
    found = thins(Auto(configure("auto")), ([0.2] * 10 + [0.8] * 40) * 4)
    changes = np.flatnonzero(np.diff(found))
    assert len(changes) > 2 and np.diff(changes).min() >= LEAST_STEPS_BETWEEN


def test_a_pinned_share_and_a_users_key_win_over_the_timers_and_over_a_checkpoint():
    thins(measured := Auto(configure("auto")), [0.2] * 8)
    for keys, expected in (({}, 1), ({"auto.generation_share": 0.7}, None), ({"majority_ratio": 2.0}, 2)):
        auto = Auto(configure("auto", keys))
        auto.load_state_dict(json.loads(json.dumps(measured.state_dict())))
        assert auto.settings().majority_ratio == expected
        thins(auto, [0.2] * 40)
        assert auto.settings().majority_ratio == expected


def test_any_choice_can_leave_a_key_to_auto():
    ext = configure("both", {"majority_ratio": "auto", "auto.generation_share": 0.3})
    assert Auto(ext).settings().majority_ratio == 1 and Auto(ext).settings().replay.enable
    with pytest.raises(ExtError, match=r"ext\.replay\.ratio='auto' is not allowed"):
        configure("both", {"replay.ratio": "auto"})


def test_the_wait_for_generation_that_runs_beside_training_is_not_taken_for_its_time():
    timers = {"gen": 5, "old_log_prob": 2, "ref": 1, "update_actor": 7, "adv": 3}
    assert read_seconds(timers, "sync") == read_seconds(timers, "colocate_async") == Seconds(5, 10)
    assert read_seconds(timers, "separate_async") is None


MEGATRON = f"model_engine=megatron +{ACTOR}.megatron.override_transformer_config"
LEGACY_MOE = f"{ACTOR}.megatron.vanilla_mbridge=true {ACTOR}.megatron.expert_model_parallel_size=2"
UNWEIGHABLE = [
    f"{ACTOR}.policy_loss.loss_mode=geo_mean",
    f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",
    f"{MEGATRON}.moe_router_load_balancing_type=aux_loss",
    f"{MEGATRON}.moe_router_load_balancing_type=[seq_aux_loss,global_aux_loss]",
    f"{MEGATRON}.moe_z_loss_coeff=0.001",
    f"model_engine=megatron {LEGACY_MOE}",
    "actor_rollout_ref.model.mtp.enable=true actor_rollout_ref.model.mtp.enable_train=true",
]


@pytest.mark.parametrize(
    ("overrides", "left_off"),
    [
        ("", []),
        ("algorithm.rollout_correction.rollout_is_batch_normalize=true", ["skip_unused_passes"]),
        (f"{ACTOR}.use_kl_loss=true {ACTOR}.entropy_coeff=0.01", []),
        (f"{MEGATRON}.moe_router_load_balancing_type=none {LEGACY_MOE}", []),
        *((each, ["skip_zero_advantage", "majority_ratio"]) for each in UNWEIGHABLE),
        ("trainer.v1.trainer_mode=separate_async", ["majority_ratio"]),
        ("trainer.v1.trainer_mode=separate_async ext.auto.generation_share=0.3", []),
        ("skip.rollout_tq.enable=true", ["prompts.enable"]),
        (
            "algorithm.adv_estimator=gae",
            ["skip_zero_advantage", "skip_unused_passes", "prompts.enable", "majority_ratio"],
        ),
    ],
)
def test_what_conflicts_with_the_job_is_left_off_and_named(overrides, left_off):
    config = compose_config(*SOUND, *overrides.split())
    ext = preflight.check(config)
    said = " ".join(cautions(config, ext))
    for key in ("skip_zero_advantage", "skip_unused_passes", "prompts.enable", "majority_ratio"):
        assert (f"auto leaves ext.{key} off" in said) == (key in left_off) == (key not in ext.left_to_auto)
    assert ext.prompts.enable == ("prompts.enable" not in left_off)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("ext.prompts.enable=true algorithm.use_kl_in_reward=true", "Set ext.prompts.enable=false"),
        (f"ext.skip_zero_advantage=true {UNWEIGHABLE[2]}", "auxiliary loss.*Set ext.skip_zero_advantage=false"),
        (f"ext.majority_ratio=2 {UNWEIGHABLE[0]}", "geo_mean. Set ext.majority_ratio=null"),
        ("ext.prompts.pilot=4", "pilot is not a key.*CHANGELOG"),
        ("ext.prompts.memory=nowhere.jsonl", "nowhere.jsonl can't be read"),
        ("ext.auto.generation_share=70", "less than or equal to 1"),
    ],
)
def test_a_conflict_that_the_user_asked_for_is_refused(overrides, words):
    with pytest.raises(ExtError, match=words):
        preflight.check(compose_config(*SOUND, *overrides.split()))
