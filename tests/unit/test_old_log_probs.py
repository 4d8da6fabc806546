"""``ext.reuse_log_probs``, with verl's own loss and correction. ``tests/trainer/test_fast.py`` has the real trainer."""

import math

import pytest
import torch
from harness.settings import ACTOR, MODEL, ROLLOUT, compose_config
from harness.updates import gradient_of, loss_of, made_up_row, padding_row
from omegaconf import OmegaConf

from verl_ext.core.update.layout import Grid
from verl_ext.plugin.checks.preflight import check
from verl_ext.plugin.driver.old_log_probs import later_rows, obstacle
from verl_ext.plugin.workers.old_log_probs import CORRECTION, MISMATCH, Correction, mismatch_metrics

AUTO = ["+ext=auto", "algorithm.adv_estimator=grpo"]


@pytest.fixture(scope="module")
def config():
    return compose_config(*AUTO, f"{ACTOR}.use_kl_loss=true")


def with_pass(row, is_first):
    """The row as verl's pass and correction would have left it. The server's log-probs are far from the model's."""
    server, live = row["old_log_probs"] * 4, row["response_mask"]
    old = row["log_probs"].detach()[1:-1] if is_first else row["old_log_probs"]
    weights = (old - server).exp().clamp(max=2) * live
    return {**row, "rollout_log_probs": server * live, "old_log_probs": old, "rollout_is_weights": weights}


@pytest.mark.parametrize("loss_mode", ["vanilla", "gspo", "cispo", "gpg", "dppo_tv"])
@pytest.mark.parametrize("old_log_probs", ["absent", "NaN", "from a pass"])
def test_the_gradient_is_that_with_the_pass(config, loss_mode, old_log_probs):
    actor = config.actor_rollout_ref.actor
    actor.policy_loss.loss_mode = loss_mode
    rows = [made_up_row("a", index, (-1.0) ** index, 5 + index, prefix=index) for index in range(4)]
    rows = [with_pass(row, old_log_probs != "from a pass") for row in [*rows, padding_row(), padding_row()]]
    cells = [rows[:2], rows[2:5], rows[5:]]
    expected = gradient_of(loss_of(actor, cells, {"global_batch_size": 4})[0], rows)
    weights = torch.cat([row["rollout_is_weights"] for row in rows])
    assert weights.max() == 2 and ((weights > 0) & (weights < 2)).any() and expected.any()
    gaps = [(row["old_log_probs"].exp() - row["rollout_log_probs"].exp())[row["loss_mask"] > 0] for row in rows]
    for row in rows:
        del row["rollout_is_weights"]
        if old_log_probs == "absent":
            del row["old_log_probs"]
        elif old_log_probs == "NaN":
            row["old_log_probs"] = row["old_log_probs"] * math.nan
    settings = {"global_batch_size": 4, CORRECTION: Correction({"rollout_is": "token"})}
    loss, metrics = loss_of(actor, cells, settings)
    torch.testing.assert_close(gradient_of(loss, rows), expected)
    merged = mismatch_metrics([each[MISMATCH] for each in metrics])
    assert merged["training/rollout_probs_diff_mean"] == pytest.approx(float(torch.cat(gaps).abs().mean()))
    assert merged["training/rollout_probs_diff_max"] == pytest.approx(float(torch.cat(gaps).abs().max()))


@pytest.mark.parametrize(
    ("changes", "model", "reason"),
    [
        ({}, {"attention_dropout": 0.0}, None),
        ({f"{ACTOR}.veomni.router_replay.mode": "R3", f"{ACTOR}.strategy": "veomni"}, {}, None),
        ({}, {"text_config": {"attention_dropout": 0.1}}, "attention_dropout=0.1"),
        ({f"{MODEL}.lora.dropout": 0.05}, {}, "dropout=0.05"),
        ({f"{ACTOR}.veomni.router_replay.mode": "R2", f"{ACTOR}.strategy": "veomni"}, {}, "router replay"),
        ({f"{ACTOR}.ppo_epochs": 2}, {}, "ppo_epochs=2"),
        ({"ext.replay.enable": True}, {}, "replay pool"),
        ({"algorithm.use_kl_in_reward": True}, {}, "needs skipping"),
        ({"algorithm.rollout_correction.rollout_is_batch_normalize": True}, {}, "needs skipping"),
        ({"algorithm.rollout_correction.rollout_rs": "token_k1"}, {}, "rejection sampling"),
        ({"algorithm.rollout_correction.bypass_mode": True}, {}, "bypass"),
        ({f"{ROLLOUT}.calculate_log_probs": False}, {}, "entropy"),
    ],
)
def test_the_pass_stays_wherever_it_changes_something(config, changes, model, reason):
    config = config.copy()
    for key, value in {f"{ROLLOUT}.n": 8, **changes}.items():
        OmegaConf.update(config, key, value, force_add=True)
    found = obstacle(config, check(config), model, is_stock=True)
    assert reason in found if reason else found is None
    assert obstacle(config, check(config), model, is_stock=False)


def test_only_the_first_mini_batch_of_each_rank_is_spared_and_a_shuffle_hides_it():
    places = ["a", "b", "c", None, "d", None, "e", "f"]
    assert later_rows(places, Grid(2, 2), shuffles=False) == ["c", "e", "f"]
    assert later_rows(places, Grid(2, 2), shuffles=True) == list("abcdef")
    assert later_rows(places, Grid(1, 2), shuffles=True) == []
