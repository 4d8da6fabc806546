"""What reaches the optimizer, as far as replay is concerned."""

import math
from collections import Counter

import pytest
import torch
from harness.records import episodes_by_prompt, has_advantage, identity, is_padding
from harness.scenarios import TRAINING_RUNS

pytestmark = pytest.mark.parametrize("run", TRAINING_RUNS, indirect=True)


def with_signal(run, step):
    """Fresh rows with an advantage. The only survivor of a skipped group keeps its raw score, which is none."""
    rows = run.rows("fresh", step)
    groups = episodes_by_prompt(rows)
    if run.metrics[step].get("ext/auto/thinning"):  # test_thinned_updates.py checks which rows that leaves
        trained = set(map(identity, run.trained(step)))
        rows = [row for row in rows if identity(row) in trained]
    return [row for row in rows if has_advantage(row) and len(groups[row["uid"]]) > 1]


def age_of(row, step):
    return step - (row["tag"]["min_global_steps"] + 1)


def count_episodes(rows):
    return len({identity(row)[:2] for row in rows})


def test_every_fresh_row_is_trained_on_once_an_epoch(run):
    epochs = run.config.actor_rollout_ref.actor.ppo_epochs
    for step in run.steps:
        fresh = with_signal(run, step) if run.config.ext.skip_zero_advantage else run.rows("fresh", step)
        expected = [row for row in fresh if row["response_mask"].any()]
        expected = {*map(identity, expected), *map(identity, run.replayed(step))}
        assert Counter(map(identity, run.trained(step))) == dict.fromkeys(expected, epochs)


def test_replayed_rows_equal_their_first_appearance(run):
    replayed = [row for step in run.steps for row in run.replayed(step)]
    assert replayed
    for row in replayed:
        _, first = run.first_seen[identity(row)]
        assert has_advantage(first)
        for name, value in first.items():
            if isinstance(value, torch.Tensor):
                assert torch.equal(row[name], value), name


def test_replayed_rows_are_no_older_than_tau_max(run):
    for step in run.steps:
        ages = []
        for row in run.replayed(step):
            first_step, first = run.first_seen[identity(row)]
            assert first_step < step
            ages.append(age_of(first, step))
        assert all(1 <= age <= run.config.ext.replay.tau_max for age in ages)
        assert run.metrics[step].get("ext/replay/age_max") == max(ages, default=None)


def test_the_draw_is_the_ratio_of_fresh_rollouts_with_signal(run):
    exact = 0
    for step in run.steps:
        wanted = math.floor(run.config.ext.replay.ratio * count_episodes(with_signal(run, step)) + 0.5)
        drawn, metrics = count_episodes(run.replayed(step)), run.metrics[step]
        assert metrics["ext/replay/drawn"] == drawn
        stored = {key.rsplit("_", 1)[0] for key in run.events("stored", step)[0]["tags"]}
        held = [row for born, row in run.first_seen.values() if born < step and row["key"].rsplit("_", 1)[0] in stored]
        pool = count_episodes(row for row in held if age_of(row, step) <= run.config.ext.replay.tau_max)
        assert drawn == (min(wanted, pool) if step > run.config.ext.replay.warmup_steps else 0)
        exact += 0 < drawn == wanted
    assert exact


def test_rows_are_spread_evenly_over_mini_batches_and_ranks(run):
    updates = run.config.trainer.v1.get(run.config.trainer.v1.trainer_mode).get("parameter_sync_step", 1)
    for step in run.steps:
        replayed = set(map(identity, run.replayed(step)))
        mini_batches = run.mini_batches(step)
        per_update = len(mini_batches) // updates // run.config.actor_rollout_ref.actor.ppo_epochs
        for start in range(0, len(mini_batches), per_update) if replayed else ():
            for counts in (lambda row: identity(row) in replayed, lambda row: not is_padding(row)):  # noqa: B023
                cells = [
                    [sum(map(counts, rank["rows"])) for rank in ranks] for ranks in mini_batches[start:][:per_update]
                ]
                cells = torch.tensor(cells)
                assert cells.shape[1] == run.config.trainer.n_gpus_per_node
                for totals in (cells, cells.sum(0), cells.sum(1)):
                    assert totals.max() - totals.min() <= 1


def test_the_optimizer_takes_as_many_steps_as_stock(run):
    actor = run.config.actor_rollout_ref.actor
    mini_batch = actor.ppo_mini_batch_size * run.config.actor_rollout_ref.rollout.n
    for step in run.steps:
        stock = sum(math.ceil(len(event["rows"]) / mini_batch) for event in run.events("fresh", step))
        assert len(run.mini_batches(step)) == stock * actor.ppo_epochs == run.metrics[step]["ext/optimizer_steps"]


def test_verls_rollout_metrics_describe_the_fresh_rows_alone(run):
    """Without the prefixed ones, which stock verl would not have rolled."""
    for step in run.steps:
        fresh = [row for row in run.rows("fresh", step) if row["uid"] not in run.prefixes]
        scores = [float(row["rm_scores"].sum()) for row in fresh]
        lengths = [len(row["responses"]) for row in fresh]
        assert run.metrics[step]["critic/score/mean"] == pytest.approx(sum(scores) / len(fresh), abs=1e-6)
        assert run.metrics[step]["response_length/mean"] == pytest.approx(sum(lengths) / len(fresh))


def test_storage_holds_the_pool_and_unsampled_groups_and_nothing_else(run):
    for step in run.steps[1:]:
        tags = run.events("stored", step)[0]["tags"]
        kept = [key for key in tags if key.partition("_")[0] not in tags]
        assert len(kept) == run.metrics[step - 1]["ext/replay/pool_rows"]
