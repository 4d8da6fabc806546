"""The per-episode client, under verl's own loops and a user's."""

import pytest
from harness import repos
from harness.episodes import LIVE_VERSION, TOKENIZER, Bench, following, trace_of, trajectory_of

from verl_ext.core.prefix.cuts import cut
from verl_ext.core.records import Prefix

ADDING = following([repos.call("add", amount=1)] * 4 + ["Done."])


@pytest.fixture(scope="module")
def bench():
    return Bench()


@pytest.mark.parametrize("kept", range(1, 8))
def test_ids_mask_and_log_probs_stay_aligned_at_every_cut(kept):
    prefix, params = Prefix(opening=TOKENIZER.encode("abcdefg"[:kept])), {"logprobs": True}
    bench = Bench("data.max_response_length=8")
    output, [(prompt, sent)] = bench.run("single_turn_agent", lambda _: "X" * 20, "q", prefix, sampling_params=params)
    assert TOKENIZER.decode(output.response_ids) == "abcdefg"[:kept].ljust(8, "X")
    assert output.response_mask == [0] * kept + [1] * (8 - kept)
    assert output.response_logprobs == [0.0] * kept + [-1.0] * (8 - kept)
    assert prompt == output.prompt_ids + prefix.opening
    assert (sent, params) == ({"logprobs": True, "max_tokens": 8 - kept}, {"logprobs": True})


def test_a_loops_own_token_limit_keeps_its_name(bench):
    prefix, params = Prefix(opening=TOKENIZER.encode("ab")), {"logprobs": True, "max_new_tokens": 5}
    _, [(_, sent)] = bench.run("single_turn_agent", lambda _: "X", "q", prefix, sampling_params=params)
    assert sent == {"logprobs": True, "max_new_tokens": 3}


@pytest.mark.parametrize("agent", ["tool_agent", "tally"])
def test_version_stamps_come_from_live_calls(bench, agent):
    prefix = cut(trajectory_of(bench.run(agent, ADDING, "q")[0]), 0.5)
    output, calls = bench.run(agent, ADDING, "q", prefix)
    assert (len(calls), output.extra_fields["total"]) == (2, 4)
    assert output.extra_fields["min_global_steps"] == output.extra_fields["max_global_steps"] == LIVE_VERSION


@pytest.mark.parametrize(("agent", "restarts"), [("tool_agent", True), ("tally", False)])
def test_strict_mode_restarts_an_episode_whose_observation_differs(agent, restarts):
    bench = Bench("ext.prefix.on_divergence=restart")
    prefix = cut(trajectory_of(bench.run(agent, ADDING, "q")[0]), 0.5)
    output, calls = bench.run(agent, ADDING, "q", prefix)
    assert (len(calls), output.response_mask[0], trace_of(output).divergences) == ((5, 1, 1) if restarts else (2, 0, 0))
    assert output.extra_fields["total"] == 4


@pytest.mark.parametrize("agent", ["tool_agent", "tally"])
def test_an_episode_whose_prefix_uses_up_the_budget_runs_again_unprefixed(bench, agent):
    prefix = cut(trajectory_of(bench.run(agent, ADDING, "q")[0]), 0.8)
    output, _ = Bench("data.max_response_length=150").run(agent, ADDING, "q", prefix)
    assert (output.response_mask[0], trace_of(output).tokens_replayed) == (1, 0)


@pytest.mark.parametrize(
    ("agent", "reason"), [("rewrites", "rewrites its history"), ("concurrent", "generates concurrently")]
)
def test_an_episode_that_turns_irregular_under_a_prefix_runs_again_unprefixed(bench, agent, reason):
    opening = Prefix(opening=TOKENIZER.encode("<tool"))
    prefix = opening if agent == "concurrent" else cut(trajectory_of(bench.run("tally", ADDING, "q")[0]), 0.5)
    output, _ = bench.run(agent, ADDING, "q", prefix)
    assert (output.response_mask[0], trace_of(output).tokens_replayed, trace_of(output).irregular) == (1, 0, reason)
