"""What reaches the passes and the optimizer when groups are thinned. ``test_gradients.py`` checks the weights."""

from statistics import fmean

import pytest
import torch
from harness import reference
from harness.records import episodes_by_prompt, identity, is_padding, passed
from transformers import AutoModelForCausalLM


def test_a_group_gives_its_minority_and_as_many_of_its_majority(runs):
    run = runs.thinned
    for step in run.steps:
        trained, expected = episodes_by_prompt(run.trained(step)), 0
        for uid, rows in episodes_by_prompt(run.rows("fresh", step)).items():
            minority = min(passes := sum(map(passed, rows)), len(rows) - passes)
            kept = [False] * minority + [True] * minority
            if not minority and run.config.actor_rollout_ref.actor.use_kl_loss:
                kept = [passed(rows[0])]
            assert sorted(map(passed, trained.get(uid, []))) == kept
            expected += len(kept)
        assert (run.metrics[step]["ext/rows/fresh"], run.metrics[step]["ext/rows/skipped"]) == (expected, 64 - expected)
        assert len(run.mini_batches(step)) == 2


def test_only_rows_that_were_trained_on_are_replayed_and_they_keep_their_weight(runs):
    run = runs.thinned
    replayed = [row for step in run.steps for row in run.replayed(step)]
    assert any(run.weight(row) > 1 for row in replayed)
    for row in replayed:
        step, first = run.first_seen[identity(row)]
        assert identity(row) in map(identity, run.trained(step))
        assert torch.equal(row["advantages"], first["advantages"])


def test_the_passes_get_the_rows_that_are_trained_on_and_only_enough_others_to_fill_the_ranks(runs):
    run = runs.thinned
    for step in run.steps:
        trained = set(map(identity, run.trained(step)))
        keys = {row["key"] for row in run.rows("fresh", step) if identity(row) in trained}
        for name in ("_compute_old_log_prob", "_compute_ref_log_prob"):
            (event,) = run.events(name, step)
            assert keys <= set(event["keys"]) and len(event["keys"]) < min(len(keys) + 8, 64)


def test_trained_rows_have_the_models_log_probs_and_no_stand_ins(runs):
    run, step = runs.thinned, runs.thinned.steps[-1]
    initial = AutoModelForCausalLM.from_pretrained(run.model)
    for row in run.trained(step):
        born, _ = run.first_seen[identity(row)]
        policy, live = reference.load(run.model, run.mini_batches(born)[0][0]["weights"]), run.live_tokens(row)
        with torch.no_grad():
            old, ref = (reference.response_log_probs(model, row)[live] for model in (policy, initial))
        torch.testing.assert_close(row["old_log_probs"][live], old, atol=1e-4, rtol=0)
        torch.testing.assert_close(row["ref_log_prob"][live], ref, atol=1e-4, rtol=0)
    assert any(not torch.allclose(row["ref_log_prob"], row["old_log_probs"], atol=1e-2) for row in run.trained(step))


def test_groups_are_counted_whole_and_prefixed_ones_are_thinned_too(runs):
    run = runs.thinned
    assert all(run.metrics[step]["ext/groups/complete"] == 8 for step in run.steps)
    assert any(row["uid"] in run.prefixes and run.weight(row) > 1 for step in run.steps for row in run.trained(step))


def test_routing_from_the_pass_reaches_the_update_in_every_row_and_in_its_padding(runs):
    rows = runs.thinned.rows("update")
    assert any(map(is_padding, rows))
    for row in rows:
        assert len(row["routed_experts"]) == len(row["input_ids"])
        assert is_padding(row) or torch.equal(row["routed_experts"][:, 0, 0].long(), row["input_ids"] % 7)


def test_the_rollout_mismatch_is_a_mean_over_the_rows_that_had_a_pass(runs):
    run = runs.thinned
    for step in run.steps:
        (event,) = run.events("_compute_old_log_prob", step)
        rows = [row for row in run.rows("fresh", step) if row["key"] in event["keys"]]
        gaps = torch.cat([(row["rollout_log_probs"] - row["old_log_probs"])[run.live_tokens(row)] for row in rows])
        assert gaps.mean() > 0.01
        assert run.metrics[step]["rollout_corr/kl"] == pytest.approx(float(gaps.mean()), rel=1e-3)


def test_ppo_kl_is_a_mean_over_the_micro_batches_that_hold_a_real_row(runs):
    run, size, empty = runs.thinned, runs.thinned.config.actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu, 0
    for step in run.steps:
        means = []
        for ranks in run.mini_batches(step):
            model = reference.load(run.model, ranks[0]["weights"])
            parts = [rank["rows"][start:][:size] for rank in ranks for start in range(0, len(rank["rows"]), size)]
            parts = [[row for row in rows if not is_padding(row)] for rows in parts]
            empty += parts.count([])
            with torch.no_grad():
                gaps = [
                    [
                        (row["old_log_probs"] - reference.response_log_probs(model, row))[run.live_tokens(row)]
                        for row in rows
                    ]
                    for rows in parts
                ]
            means.append(fmean(float(torch.cat(each).mean()) for each in gaps if each))
        assert run.metrics[step]["actor/ppo_kl"] == pytest.approx(fmean(means), rel=1e-2, abs=1e-5)
    assert empty
