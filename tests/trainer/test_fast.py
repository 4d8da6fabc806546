"""``+ext=fast`` and the spared pass through the real trainer. ``test_gradients.py`` checks their gradients."""

import math

import pytest
import torch
from harness import reference
from harness.records import episodes_by_prompt, identity, is_padding

from verl_ext.core.savings import estimate_savings


def gaps(run, step):
    """For each trained token, its log-prob under the weights with which the step began, and the server's."""
    policy = reference.load(run.model, run.mini_batches(step)[0][0]["weights"])
    fresh = set(map(identity, run.rows("fresh", step)))
    rows = [row for row in run.trained(step) if identity(row) in fresh]
    with torch.no_grad():
        own = torch.cat([reference.response_log_probs(policy, row)[run.live_tokens(row)] for row in rows])
    return own, torch.cat([row["rollout_log_probs"][run.live_tokens(row)] for row in rows])


def test_a_group_that_verl_would_drop_for_its_age_is_waited_for(runs):
    run = runs.fast_killed
    assert "trainer_mode=colocate_async, trainer.v1.sampler.max_off_policy_strategy=wait" in run.log
    assert not any("training/off_policy/evicted_samples" in values for values in run.metrics.values())
    dropped = episodes_by_prompt(run.rows("dropped"))
    assert all(len({float(row["rm_scores"].sum()) for row in rows}) == 1 for rows in dropped.values())
    ended = {row["uid"] for row in run.rows("fresh")} | dropped.keys()
    early = [row for step in run.steps[:-2] for row in run.rows("dispatch", step)]
    assert any(row["index"] % 3 == 0 for row in early) and {row["uid"] for row in early} <= ended


def test_stale_tokens_differ_from_the_policy_enough_for_their_weights_to_matter(runs):
    assert max((own - server).abs().max() for own, server in (gaps(runs.fast_killed, step) for step in (2, 3, 4))) > 0.1


def test_only_later_mini_batches_have_the_pass(runs):
    run = runs.auto_killed
    for step in run.steps:
        first, later = ({identity(row) for rank in ranks for row in rank["rows"]} for ranks in run.mini_batches(step))
        rows, (event,) = run.rows("fresh", step), run.events("_compute_old_log_prob", step)
        needed = {row["key"] for row in rows if identity(row) in later}
        assert needed <= set(event["keys"]) and len(event["keys"]) <= len(needed) + 1
        spared = sum(len(row["input_ids"]) for row in rows if identity(row) in first)
        assert run.metrics[step]["ext/tokens/reused"] == spared > 0
        assert run.metrics[step]["timing_s/old_log_prob"] > 0 and run.metrics[step]["timing_s/update_actor"] > 0


@pytest.mark.parametrize("run", ["resting", "fast_swe"], indirect=True)
def test_a_step_with_one_mini_batch_has_no_pass(run):
    assert run.rows("update") and not run.events("_compute_old_log_prob")


@pytest.mark.parametrize("run", ["auto_killed", "fast_swe"], indirect=True)
def test_without_the_pass_the_mismatch_with_the_server_is_still_logged(run):
    for step in filter(run.trained, run.steps):
        (own, server), metrics = gaps(run, step), run.metrics[step]
        difference = (own.exp() - server.exp()).abs()
        assert metrics["training/rollout_probs_diff_mean"] == pytest.approx(float(difference.mean()), rel=1e-3)
        assert metrics["training/rollout_probs_diff_max"] == pytest.approx(float(difference.max()), rel=1e-3)
        assert metrics["rollout_corr/kl"] == pytest.approx(float((server - own).mean()), rel=1e-3)
        assert math.isfinite(metrics["actor/entropy"])


def test_with_replay_every_trained_row_has_its_pass(runs):
    run = runs.fast_killed
    assert "no old log-probs are taken from the update, because the replay pool" in run.log
    assert all(row["old_log_probs"].isfinite().all() for row in run.rows("update"))


def test_no_mini_batch_ends_with_padding_on_every_rank(runs):
    for step in runs.auto_killed.steps:
        for ranks in runs.auto_killed.mini_batches(step):
            assert len(ranks[0]["rows"]) == 1 or not all(is_padding(rank["rows"][-1]) for rank in ranks)


def test_the_swe_agent_trains_on_stale_episodes(runs):
    run = runs.fast_swe
    assert run.steps == [1, 2, 3] and all(run.trained(step) for step in run.steps)
    assert any(values["training/off_policy/trajectory_staleness_worst/max"] for values in run.metrics.values())


def test_a_run_ends_by_saying_what_it_chose_and_saved(runs):
    run = runs.resting
    assert f"verl_ext: {estimate_savings(run.metrics.values())}" in run.log and "Of 12 steps" in run.log
    assert run.log.count("chose as follows") == 2
