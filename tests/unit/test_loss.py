"""The loss wrapper around verl's own ``ppo_loss``, for every policy loss and aggregation mode."""

import pickle

import pytest
import torch
from harness.settings import ACTOR, compose_config
from harness.updates import MODES, gradient_of, loss_function, loss_of, made_up_row
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.utils import tensordict_utils as tu
from verl.utils.metric import Metric

from verl_ext.plugin.checks.loss_terms import ADVANTAGE_ONLY, SUMS_OVER_ROWS
from verl_ext.plugin.workers.loss import ClipRule, wrapped_loss
from verl_ext.plugin.workers.padding import without_empty_means


@pytest.fixture(scope="module")
def actor():
    settings = ["use_kl_loss=true", "entropy_coeff=0.1", "loss_scale_factor=4", "policy_loss.dro_beta=0.1"]
    bypass = f"+{ACTOR}.policy_loss.rollout_correction.loss_type=ppo_clip"
    return compose_config(*(f"{ACTOR}.{each}" for each in settings), bypass).actor_rollout_ref.actor


def loss_and_gradient(actor, masks, under_mask):
    """Rows of 2 prompt and 3 response tokens. Old log-probs are ``under_mask`` wherever the mask is zero."""

    def nested(tensor):
        return torch.nested.as_nested_tensor(list(tensor), layout=torch.jagged)

    mask = torch.tensor(masks)
    values = torch.linspace(-2, -0.5, 5 * len(mask), requires_grad=True)
    old = torch.where(mask.bool(), -1.2, under_mask)
    columns = {
        "response_mask": mask,
        "loss_mask": mask,
        "responses": mask,
        "prompts": mask[:, :2],
        "advantages": mask.float(),
    }
    data = tu.get_tensordict(
        {name: nested(value) for name, value in {**columns, "old_log_probs": old, "ref_log_prob": old}.items()},
        {"dp_size": 1, "batch_num_tokens": int(mask.sum()), "global_batch_size": 2},
    )
    loss_fn = loss_function(actor)
    loss, metrics = wrapped_loss(loss_fn, ClipRule(actor), {"log_probs": values, "entropy": -values}, data)
    loss.backward()
    return loss.item(), values.grad.view(-1, 5)[:, 1:4], metrics


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("loss_mode", POLICY_LOSS_REGISTRY)
def test_masked_tokens_and_rows_add_nothing_and_the_loss_stays_finite(actor, loss_mode, mode):
    actor.policy_loss.loss_mode, actor.loss_agg_mode = loss_mode, mode
    masks = [[0, 1, 1], [0, 0, 1], [0, 0, 0]]
    results = []
    for junk in (-1.0, torch.nan):
        torch.manual_seed(0)
        results.append(loss_and_gradient(actor, masks, junk))
    (loss, gradient, metrics), (other_loss, other_gradient, _) = results
    assert loss == other_loss and torch.equal(gradient, other_gradient)
    assert gradient.isfinite().all() and (gradient != 0).long().tolist() == masks

    loss, gradient, empty_metrics = loss_and_gradient(actor, [[0, 0, 0]], 0.0)
    assert loss == 0 and not gradient.any()
    assert empty_metrics.keys() == metrics.keys()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("loss_mode", POLICY_LOSS_REGISTRY)
def test_padding_rows_change_neither_the_loss_nor_its_gradient_nor_a_metric(actor, loss_mode, mode):
    actor.policy_loss.loss_mode, actor.loss_agg_mode = loss_mode, mode
    rows, results = [made_up_row("a", 0, 1.0, 4, prefix=1), made_up_row("a", 1, -0.5, 3)], []
    for cell in (rows, [None, rows[0], None, rows[1], None]):
        torch.manual_seed(0)
        loss, (metrics,) = loss_of(actor, [cell], {"global_batch_size": 2})
        results.append((loss, gradient_of(loss, rows), {k: getattr(v, "values", v) for k, v in metrics.items()}))
    torch.testing.assert_close(*results)


def test_a_micro_batch_of_padding_is_left_out_of_the_means_but_not_of_the_sums(actor):
    actor.policy_loss.loss_mode, actor.loss_agg_mode = "vanilla", "token-mean"
    _, ranks = loss_of(actor, [[made_up_row("a", 0, 1.0, 40)], [None]], {"global_batch_size": 1})
    alone = {name: ranks[0][name].aggregate() for name in ("actor/pg_clipfrac", "actor/ppo_kl", "actor/pg_loss")}
    gathered = pickle.loads(pickle.dumps({name: [each[name] for each in ranks] for name in alone}))
    without_empty_means(gathered)
    assert all(alone.values())
    expected = {**alone, "actor/pg_loss": alone["actor/pg_loss"] / 2}  # verl doubles a sum's share on two ranks
    assert {name: Metric.aggregate_dp(each) for name, each in gathered.items()} == pytest.approx(expected)


@pytest.mark.parametrize("loss_mode", POLICY_LOSS_REGISTRY)
def test_rows_are_left_out_only_of_a_policy_loss_that_is_a_sum_over_them(actor, loss_mode):
    actor.policy_loss.loss_mode, actor.loss_agg_mode = loss_mode, "token-sum"
    rows = [made_up_row("a", session, advantage, 30) for session, advantage in enumerate([3.0, -2.0, 0.0])]

    def policy_loss(*rows):
        torch.manual_seed(0)
        return loss_of(actor, [rows], {"global_batch_size": 3})[1][0]["actor/pg_loss"].aggregate()

    is_sum = policy_loss(*rows) == pytest.approx(sum(map(policy_loss, rows)), abs=1e-4)
    assert is_sum == (loss_mode in SUMS_OVER_ROWS)
    if is_sum:
        assert (policy_loss(rows[-1]) == 0) == (loss_mode in ADVANTAGE_ONLY)
