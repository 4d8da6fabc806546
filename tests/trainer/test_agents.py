"""Replay by execution through the real trainer. ``test_gradients`` checks the same run's gradients."""

import hashlib
import re

import pytest
from harness.records import episodes_by_prompt, passed

from verl_ext.commands.demo.model import byte_tokenizer

TURNS = 5


def prefixed_groups(run, agent):
    groups = episodes_by_prompt(run.rows("fresh"))
    return [rows for uid, rows in groups.items() if uid in run.prefixes and rows[0]["data_source"] == agent]


@pytest.mark.parametrize("agent", ["tool_agent", "tally", "verl_ext_swe"])
def test_replayed_turns_cost_no_call_and_the_reward_comes_from_the_rebuilt_state(runs, agent):
    run = runs.agents
    groups = prefixed_groups(run, agent)
    assert groups
    for rows in groups:
        for row in rows:
            ids, replayed = row["input_ids"].tolist(), len(row["verl_ext"]["turns"])
            turns = [ids[start:end] for start, end in row["extra_fields"]["verl_ext"]["turns"]]
            assert [token for turn in turns[:replayed] for token in turn] == run.prefixes[row["uid"]]
            assert 0 < replayed < len(turns) == TURNS
            assert len(run.generated_spans(row)) == TURNS - replayed
        # Passing takes the effects of all four calls, of which the first were replayed.
        assert sum(map(passed, rows)) == int(rows[0]["raw_prompt"][0]["content"].split()[1])


def test_every_call_of_a_swe_turn_runs_in_order_and_a_replay_rebuilds_the_originals_tree(runs):
    run, digests, replayed = runs.agents, set(), set()
    for row in (row for row in run.rows("fresh") if row["data_source"] == "verl_ext_swe"):
        text = byte_tokenizer().decode(row["responses"])
        assert text.count("<tool_call>") == text.count("[exit status 0]") + text.count("Wrote draft.py") == 6
        digests.add(re.search(r"[0-9a-f]{32}", text)[0])
        replayed.add(len(row["verl_ext"]["turns"]))
    assert 0 in replayed and len(replayed) > 1
    assert len(digests) == 1 and digests != {hashlib.md5().hexdigest()}


def test_only_tokens_generated_in_this_episode_have_a_loss(runs):
    run = runs.agents
    assert any(row["uid"] in run.prefixes for row in run.replayed(3))
    for row in (row for step in run.steps for row in run.trained(step)):
        assert row["response_mask"].tolist() == row["loss_mask"].tolist() == run.live_tokens(row).long().tolist()
        assert 0 < row["response_mask"].sum() < len(row["responses"])


def test_observations_are_live_and_their_divergences_are_counted(runs):
    run = runs.agents
    (rows,) = [rows for rows in prefixed_groups(run, "tool_agent") if rows[0]["global_steps"] == 2]
    first_live_token = run.generated_spans(rows[0])[0][0]
    assert len({tuple(row["input_ids"][:first_live_token].tolist()) for row in rows}) > 1
    # Only tool_agent's tool prints the time.
    assert run.metrics[2]["ext/prefix/divergences"] == sum(len(row["verl_ext"]["turns"]) for row in rows)


def test_loops_that_cannot_be_replayed_run_unprefixed_with_one_warning(runs):
    run = runs.agents
    assert not prefixed_groups(run, "rewrites") and not prefixed_groups(run, "concurrent")
    irregular = [row for row in run.rows("fresh") if row["data_source"] in ("rewrites", "concurrent")]
    assert sum(run.metrics[step]["ext/prefix/irregular_episodes"] for step in run.steps) == len(irregular) > 8
    assert (
        run.log.count("an agent loop rewrites its history")
        == run.log.count("an agent loop generates concurrently")
        == 1
    )
