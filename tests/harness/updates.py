"""Plans updates with the product's step, and takes their loss with verl's ``ppo_loss``, without a model."""

import itertools
from functools import partial

import torch
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.utils.losses import ppo_loss

from verl_ext.choices import configure
from verl_ext.core.records import Advantage, Episode, Row, Setup
from verl_ext.core.step import TrainingStep
from verl_ext.core.store import MemoryStore, StoredRow
from verl_ext.core.update.layout import Grid
from verl_ext.plugin.driver.updates import worker_settings
from verl_ext.plugin.workers.loss import ClipRule, wrapped_loss

MODES = ["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


def key_of(row):
    return f"{row['uid']}_{row['session_id']}_0"


def plan_update(rows, ranks, **settings):
    """For one mini-batch: each rank's rows, with None for padding, and what the workers are told.

    A row's score is the sign of its advantage.
    """
    store, episodes = MemoryStore(), []
    for row in rows:
        tokens, total = int(row["loss_mask"].sum()), (row["advantages"] * row["response_mask"]).sum()
        store.rows[key_of(row)] = StoredRow([], Advantage(abs(float(total)), tokens), payload=row)
        stored = Row(key_of(row), len(row["input_ids"]), tokens)
        episodes.append(Episode(row["uid"], [stored], 1, float(total.sign()), bool(total > 0)))
    setup = Setup(2, 4, flat_rows_have_loss=True)
    step = TrainingStep(configure("none", {"skip_zero_advantage": True, **settings}), setup, store)
    batch = [*store.rows, *[None] * (-len(rows) % ranks)]
    plan = step.plan_update(step.select(step.observe(episodes)), batch, Grid(1, ranks))
    placed, size = [key and store.rows[key].payload for key in plan.places], len(plan.places) // ranks
    told = {"global_batch_size": len(batch), **worker_settings(plan, 1)}
    told = {name: value for name, value in told.items() if name not in ("mini_batch_size", "dataloader_kwargs")}
    return [placed[start : start + size] for start in range(0, len(placed), size)], told


def every_draw(rows, ranks, count, majority_ratio=1.0):
    """The ``count`` updates that skipping and thinning can make of ``rows``. They are equally likely."""
    draws = {}
    for seed in range(1000):
        cells, settings = plan_update(rows, ranks, majority_ratio=majority_ratio, seed=seed)
        draws[frozenset(key_of(row) for row in itertools.chain(*cells) if row)] = cells, settings
        if seed >= 10 * count and len(draws) == count:
            return list(draws.values())
    raise AssertionError(f"{len(draws)} different draws, and not {count}")


def made_up_row(uid, session, advantage, length, prefix=0):
    """Its ``log_probs`` and ``entropy`` stand for a model's output, and collect the gradient."""
    generator = torch.Generator().manual_seed(length + 100 * session)
    log_probs, mask = -torch.rand(2 + length, generator=generator) - 0.1, (torch.arange(length) >= prefix).long()
    old, reference = log_probs[1:-1] + 0.2 * torch.randn(2, length, generator=generator)
    return {
        **{"uid": uid, "session_id": session, "response_mask": mask, "loss_mask": mask},
        **{"prompts": torch.ones(2), "responses": torch.ones(length), "input_ids": torch.ones(2 + length)},
        **{"advantages": advantage * mask.float(), "old_log_probs": old, "ref_log_prob": reference},
        **{"log_probs": log_probs.requires_grad_(), "entropy": (-log_probs).detach().requires_grad_()},
    }


def padding_row():
    return made_up_row("pad", 0, 0.0, length=1, prefix=1)


_CONVERTED = {}


def loss_function(actor):
    """Converting a config takes far longer than a loss, and the tests change only these two of its keys."""
    if id(actor) not in _CONVERTED:
        _CONVERTED[id(actor)] = actor, omega_conf_to_dataclass(actor)
    _, config = _CONVERTED[id(actor)]
    object.__setattr__(config, "loss_agg_mode", actor.loss_agg_mode)
    object.__setattr__(config.policy_loss, "loss_mode", actor.policy_loss.loss_mode)
    return partial(ppo_loss, config=config)


def loss_of(actor, cells, settings):
    """The mean over ranks of the loss, and each rank's metrics. Each rank has one micro-batch."""
    cells = [[row or padding_row() for row in rows] for rows in cells]
    tokens = sum(int(row["loss_mask"].sum()) for rows in cells for row in rows)
    loss_fn, results = loss_function(actor), []
    for rows in cells:
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        for name in columns.keys() - {"uid", "session_id"}:
            columns[name] = torch.nested.as_nested_tensor(columns[name], layout=torch.jagged)
        output = {name: columns.pop(name) for name in ("log_probs", "entropy")}
        data = tu.get_tensordict(columns, {"dp_size": len(cells), "batch_num_tokens": tokens, **settings})
        results.append(wrapped_loss(loss_fn, ClipRule(actor), output, data))
    return sum(loss for loss, _ in results) / len(cells), [metrics for _, metrics in results]


def gradient_of(loss, rows):
    inputs = [row[name] for row in rows for name in ("log_probs", "entropy")]
    return torch.cat(torch.autograd.grad(loss, inputs, materialize_grads=True))
