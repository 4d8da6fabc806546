"""That the verl features which the scenarios switch on really took part. The other files check what they train on."""

from collections import defaultdict

import torch
from harness.records import QUESTION_TOKENS, episodes_by_prompt, identity, is_padding, passed


def replayed_rows(run):
    return [row for step in run.steps for row in run.replayed(step)]


def test_replayed_rows_keep_reference_log_probs_and_importance_weights(runs):
    assert all({"ref_log_prob", "rollout_is_weights"} <= row.keys() for row in replayed_rows(runs.two_ranks))
    assert any(map(is_padding, runs.two_ranks.rows("update")))


def test_a_score_of_minus_one_is_a_failure(runs):
    run = runs.two_ranks
    assert {float(row["rm_scores"].sum()) for row in run.rows("fresh")} == {-1, 1}
    rows = run.rows("fresh", 1)
    assert abs(run.metrics[1]["ext/groups/unprefixed_pass_rate"] - sum(map(passed, rows)) / len(rows)) < 1e-9


def test_the_group_filter_dropped_prefixed_groups(runs):
    for run in (runs.from_stock, runs.fast_killed):
        assert episodes_by_prompt(run.rows("dropped")).keys() & run.prefixes.keys()


def test_async_rollouts_are_older_than_the_step_that_first_trains_on_them(runs):
    for run in (runs.fast_killed, runs.separate_async):
        seen = (run.first_seen[identity(row)] for row in replayed_rows(run))
        assert any(row["tag"]["min_global_steps"] + 1 < step for step, row in seen)


def test_a_users_sampler_stays_in_charge(runs):
    run = runs.separate_async
    assert all(run.metrics[step]["user/sampled"] == 32 and len(run.events("fresh", step)) == 2 for step in run.steps)


def test_an_episode_with_several_outputs_is_replayed_whole(runs):
    run = runs.several_outputs
    for step in run.steps[1:]:
        drawn = {identity(row)[:2] for row in run.replayed(step)}
        whole = {key for key, (_, row) in run.first_seen.items() if key[:2] in drawn and row["response_mask"].any()}
        assert set(map(identity, run.replayed(step))) == whole
        assert len(whole) > len(drawn)


def test_routing_and_image_fields_travel_with_a_replayed_row(runs):
    for row in replayed_rows(runs.several_outputs):
        assert torch.equal(row["routed_experts"][:, 0, 1].long(), row["input_ids"] % 7)
        assert torch.equal(row["multi_modal_inputs"]["pixel_values"][:, 0].long(), row["input_ids"])


def test_lora_trains_its_adapters_with_kl_in_the_reward(runs):
    run = runs.several_outputs
    gradients = run.events("update")[-1]["gradients"]
    assert gradients and all("lora_" in name and value.any() for name, value in gradients.items())
    assert run.metrics[run.steps[-1]]["actor/reward_kl_penalty"] != 0


def test_pool_bytes_are_the_bytes_of_the_stored_tensors(runs):
    run = runs.several_outputs
    stored = run.events("stored", 2)[0]["tags"]
    rows = [row for row in run.rows("fresh", 1) if row["key"] in stored]
    tensors = [value for row in rows for value in [*row.values(), *row["multi_modal_inputs"].values()]]
    log_probs = sum(4 * len(row["input_ids"]) for row in rows)  # the probe leaves this field out
    expected = log_probs + sum(value.nbytes for value in tensors if isinstance(value, torch.Tensor))
    assert run.metrics[1]["ext/replay/pool_bytes"] == expected


def test_prefixed_siblings_share_a_replica_and_still_differ(runs):
    run, replicas = runs.two_ranks, defaultdict(set)
    for call in run.events("route"):
        replicas[call["step"], tuple(call["prompt"])].add(call["server"])
    assert {len(servers) for (_, prompt), servers in replicas.items() if len(prompt) > QUESTION_TOKENS} == {1}
    assert any(len(servers) == 2 for servers in replicas.values())  # unprefixed ones are balanced as in stock
    groups = [rows for uid, rows in episodes_by_prompt(run.rows("fresh")).items() if uid in run.prefixes]
    assert any(len({tuple(row["responses"].tolist()) for row in rows}) > 1 for rows in groups)


def test_the_audit_covers_every_prefixed_and_replayed_row(runs):
    for run in (runs.two_ranks, runs.several_outputs):
        for step in run.steps:
            rows, metrics = len(run.rows("update", step)), run.metrics[step]
            prefixed = sum(row["uid"] in run.prefixes for row in run.trained(step))
            assert round(metrics["ext/audit/prefixed_share"] * rows) == prefixed
            assert round(metrics["ext/audit/replayed_share"] * rows) == len(run.replayed(step))
