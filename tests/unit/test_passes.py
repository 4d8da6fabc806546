"""Skipped passes, beside verl's own rollout correction and advantage estimators."""

import numpy as np
import pytest
import torch
from harness import groups
from harness.settings import ACTOR, ROLLOUT, compose_config
from transfer_queue import KVBatchMeta
from verl import DataProto
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch

from verl_ext.core.step import TrainingStep
from verl_ext.core.store import MemoryStore
from verl_ext.core.update.layout import Grid
from verl_ext.plugin.checks import preflight
from verl_ext.plugin.driver.passes import correct_rows, rows_to_pass

REJECTING = [f"algorithm.rollout_correction.{each}" for each in ("rollout_rs=token_k1", "rollout_rs_threshold=0.7_1.4")]


def advantages(config, episodes, passed):
    torch.manual_seed(0)
    rollout, gaps = -torch.rand(len(episodes), 10), torch.randn(len(episodes), 10) * torch.rand(len(episodes), 1)
    rewards = torch.zeros_like(rollout)
    rewards[:, -1] = torch.tensor([each.score for each in episodes])
    indexes, old = [index for index, each in enumerate(episodes) if each.key in passed], torch.zeros_like(rollout)
    old[indexes] = (rollout + gaps)[indexes]
    tensors = {"old_log_probs": old, "rollout_log_probs": rollout, "token_level_rewards": rewards}
    data = DataProto.from_dict(
        {**tensors, "response_mask": torch.ones_like(old).long()}, {"uid": np.array([each.uid for each in episodes])}
    )
    stock = compute_rollout_correction_and_add_to_batch
    data, _ = correct_rows(stock, indexes, data, config.algorithm.rollout_correction)
    return compute_advantage(data, config.algorithm.adv_estimator, config=config.algorithm).batch["advantages"]


@pytest.mark.parametrize(
    ("estimator", "rows_passed"), [("grpo", 7), ("grpo_vectorized", 7), ("rloo", 7), ("gpg", 7), ("opo", 17)]
)
def test_under_rejection_sampling_a_trained_row_has_the_advantage_of_a_whole_pass(estimator, rows_passed):
    """One row of the flat group has a pass too, for the logged entropy."""
    config = compose_config("+ext=thin", f"algorithm.adv_estimator={estimator}", f"{ROLLOUT}.n=8", *REJECTING)
    step = TrainingStep(preflight.check(config), preflight.step_setup(config), MemoryStore())
    batch = [groups.group(step.store, passes, passes) for passes in (1, 6, 8)]
    selection, episodes = step.select(batch), [each for group in batch for each in group.episodes]
    trained = [index for index, pick in enumerate(selection.picks) if pick.weight]
    whole = advantages(config, episodes, step.store.rows)
    torch.testing.assert_close(advantages(config, episodes, selection.scored)[trained], whole[trained])
    assert len(selection.scored) == rows_passed and (whole[trained] == 0).any()


def passed(needed, with_loss="abcdef"):
    tags = [{"seq_len": 9 - index} for index in range(6)] + [{"seq_len": 1, "is_padding": True}] * 2
    return "".join(sorted(rows_to_pass(KVBatchMeta(list("abcdefxy"), tags, "train"), needed, with_loss, Grid(1, 2))))


def test_the_ranks_are_filled_with_the_shortest_rows_that_have_a_loss():
    assert (passed("a"), passed("a", with_loss="abc"), passed("ab")) == ("af", "ac", "ab")


def test_a_pass_always_has_a_token_to_describe():
    assert (passed(""), passed("ab", with_loss="c")[:3]) == ("ef", "abc")


def test_a_batch_that_is_trained_on_whole_has_the_pass_in_verls_padding_too():
    assert passed("abcdef") == "abcdefxy"


@pytest.mark.parametrize(
    ("overrides", "rows_passed", "rows_trained"),
    [
        ("+ext=auto", 0, 0),
        (f"+ext=auto {ROLLOUT}.top_p=0.9", 1, 0),
        (f"+ext=auto {ACTOR}.entropy_coeff=0.01", 1, 1),
        (f"+ext=auto {ACTOR}.calculate_entropy=true", 1, 1),
        (f"+ext=thin {ACTOR}.calculate_entropy=true", 0, 0),
        (f"+ext=thin {ACTOR}.use_kl_loss=true", 1, 1),
    ],
)
def test_a_flat_group_gets_only_the_work_that_the_loss_or_the_logged_entropy_needs(
    overrides, rows_passed, rows_trained
):
    config = compose_config(*overrides.split(), "algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=8")
    step = TrainingStep(preflight.check(config), preflight.step_setup(config), MemoryStore())
    selection = step.select([groups.group(step.store, "flat", 0)])
    plan = step.plan_update(selection, list(step.store.rows), Grid(1, 1))
    assert len(selection.scored) == rows_passed and list(plan.weights.values()) == [8] * rows_trained
