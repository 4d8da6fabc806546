"""What ``+ext=auto`` chooses, and when."""

import json

import numpy as np
import pytest
from harness.settings import ROLLOUT, compose_config

from verl_ext.choices import configure
from verl_ext.core.economy.auto import LEAST_STEPS_BETWEEN, Auto, Seconds, stock_share
from verl_ext.core.economy.price import Tokens, price
from verl_ext.errors import ExtError
from verl_ext.integration.driver.timers import read_seconds
from verl_ext.integration.startup import preflight
from verl_ext.integration.startup.cautions import cautions

STOCK = Tokens(80, 100, 100)
SOUND = ["+ext=auto", "algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=8"]


def thins(auto, shares):
    """After each step. A step's seconds follow from its share, and from the tokens that the choices leave."""
    found = []
    for share in shares:
        left = 0.25 if auto.settings().majority_ratio else 0.5
        training = (1 - share) * left
        auto.observe(Seconds(share, training / 4, 3 * training / 4), Tokens(80, 100 * left, 100 * left), 100)
        found.append(auto.settings().majority_ratio is not None)
    return found


def test_the_price_of_a_step():
    assert price(STOCK, STOCK, 0.7) == pytest.approx(1)
    assert price(Tokens(40, 100, 50), STOCK, 0.7) == pytest.approx(0.7 / 2 + 0.3 * 250 / 400)


@pytest.mark.parametrize("left", [1, 0.5, 0.25])
def test_the_measured_share_does_not_move_with_what_is_left_out(left):
    assert stock_share(Seconds(60, 10 * left, 30 * left), Tokens(80, 100 * left, 100 * left), 100) == pytest.approx(0.6)


@pytest.mark.parametrize(("share", "expected"), [(0.3, True), (0.49, True), (0.51, False), (0.7, False)])
def test_it_thins_only_where_training_is_the_larger_cost_and_ignores_the_first_step(share, expected):
    assert thins(Auto(configure("auto")), [1 - share, *[share] * 59]) == [False] * 3 + [expected] * 57


@pytest.mark.parametrize(("share", "expected"), [(0.3, False), (0.79, False), (0.81, True)])
def test_it_replays_only_where_generation_is_nearly_all_of_a_step(share, expected):
    thins(auto := Auto(configure("auto")), [share] * 4)
    assert auto.settings().replay.enable is expected and not auto.settings().prefix.enable


@pytest.mark.parametrize("seed", range(5))
def test_a_share_that_wavers_around_the_limit_changes_nothing(seed):
    shares = np.random.default_rng(seed).uniform(0.43, 0.57, 500).tolist()
    assert len(set(thins(Auto(configure("auto")), shares)[3:])) == 1


def test_it_follows_a_lasting_change_but_not_within_twenty_steps():
    found = thins(Auto(configure("auto")), ([0.2] * 10 + [0.8] * 10) * 10)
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


@pytest.mark.parametrize(
    ("mode", "wait", "generation"), [("sync", 5, 5), ("separate_async", 5, 15), ("separate_async", 0.5, 0.5)]
)
def test_generation_that_runs_beside_training_is_more_than_the_wait_for_it(mode, wait, generation):
    timers = {"gen": wait, "old_log_prob": 2, "ref": 1, "update_actor": 7, "adv": 3}
    assert read_seconds(timers, mode) == Seconds(generation, 3, 7)


@pytest.mark.parametrize(
    ("overrides", "left_off"),
    [
        ("", []),
        ("algorithm.rollout_correction.rollout_is_batch_normalize=true", ["skip_unused_passes"]),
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
        ("ext.prompts.enable=true ext.prompts.pilot=4 reward.reward_model.enable=true", "Set ext.prompts.pilot=0"),
        ("ext.prompts.pilot=1", "one rollout shows no signal"),
        ("ext.prompts.memory=nowhere.jsonl", "nowhere.jsonl can't be read"),
        ("ext.auto.generation_share=70", "less than or equal to 1"),
    ],
)
def test_a_conflict_that_the_user_asked_for_is_refused(overrides, words):
    with pytest.raises(ExtError, match=words):
        preflight.check(compose_config(*SOUND, *overrides.split()))
