"""Averaged over its draws, a skipping or thinned update has the whole one's loss and gradient, KL and entropy too."""

import pytest
import torch
from harness.settings import ACTOR, compose_config
from harness.updates import MODES, every_draw, gradient_of, loss_of, made_up_row, plan_update

# A hard group whose failures are long, an easy one with a prefix, and one without signal.
ROWS = [
    *(made_up_row("hard", i, *each) for i, each in enumerate([(1.5, 2), (-0.5, 5), (-0.5, 9), (-0.5, 12)])),
    *(made_up_row("easy", i, *each, 2) for i, each in enumerate([(0.5, 3), (0.5, 4), (-1.5, 11), (0.5, 7)])),
    *(made_up_row("flat", i, 0.0, 6) for i in range(2)),
]


@pytest.fixture(scope="module")
def actor():
    settings = ["use_kl_loss=true", "kl_loss_coef=0.5", "entropy_coeff=0.3", "loss_scale_factor=12"]
    settings += ["policy_loss.dro_beta=0.5"]
    return compose_config(*(f"{ACTOR}.{each}" for each in settings)).actor_rollout_ref.actor


def outcome(actor, update):
    loss, ranks = loss_of(actor, *update)
    logged = [sum(each[name].aggregate() for each in ranks) for name in ("actor/pg_loss", "kl_loss")]
    return torch.cat([gradient_of(loss, ROWS), torch.tensor([loss.item(), *logged], dtype=torch.float32)])


@pytest.mark.parametrize(
    ("loss_mode", "mode", "ranks"),
    [
        *(("vanilla", mode, ranks) for mode in MODES for ranks in (1, 2)),
        *((loss_mode, "seq-mean-token-mean", 2) for loss_mode in ("gspo", "sapo", "cispo", "dro")),
    ],
)
def test_the_mean_over_all_draws_is_the_unthinned_update(actor, loss_mode, mode, ranks):
    actor.policy_loss.loss_mode, actor.loss_agg_mode = loss_mode, mode
    whole = outcome(actor, plan_update(ROWS, ranks, skip_zero_advantage=False))
    draws = torch.stack([outcome(actor, update) for update in every_draw(ROWS, ranks, count=18)])
    assert (draws - whole).norm(dim=1).min() > 0.1 * whole[:-3].norm()
    torch.testing.assert_close(draws.mean(0), whole, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_the_mean_over_the_draws_of_skipping_alone_is_stock_verls_update(actor, mode):
    actor.policy_loss.loss_mode, actor.loss_agg_mode = "vanilla", mode
    stock = outcome(actor, ([ROWS], {"global_batch_size": len(ROWS)}))
    updates = every_draw(ROWS, 1, count=2, majority_ratio=None)
    assert all(len(rows) == len(ROWS) - 1 for (rows,), _ in updates)
    torch.testing.assert_close(torch.stack([outcome(actor, each) for each in updates]).mean(0), stock)
