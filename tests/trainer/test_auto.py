"""``+ext=auto`` and prompt memory through the real trainer. ``test_gradients.py`` checks their gradients."""

import json
from collections import Counter
from statistics import median

import pytest
from harness.records import episodes_by_prompt, has_advantage, identity, passed, question
from harness.scenarios import AUTO_RUNS


def is_thinned(run, step):
    trained = set(map(identity, run.trained(step)))
    return any(has_advantage(row) and identity(row) not in trained for row in run.rows("fresh", step))


def sent(run, step):
    return [question(row) for row in run.rows("dispatch", step)]


def test_with_slow_generation_it_settles_and_does_not_thin(runs):
    run = runs.auto_killed
    assert [run.metrics[step]["ext/auto/settled"] for step in run.steps] == [0, 0, 0, 0, 1, 1]
    assert run.metrics[5]["ext/auto/generation_share"] > 0.5
    assert not any(is_thinned(run, step) or run.metrics[step]["ext/auto/thinning"] for step in run.steps)
    assert run.log.count("auto measured that generation takes") == 1 and "thinning: off" in run.log


def test_the_share_is_that_of_the_timers_however_much_was_skipped(runs):
    steps = [runs.auto_killed.metrics[step] for step in (2, 3, 4)]
    parts = [[each[f"timing_s/{name}"] for name in ("gen", "old_log_prob", "update_actor")] for each in steps]
    assert any(each["ext/rows/skipped"] for each in steps)
    share = median(seconds[0] / sum(seconds) for seconds in parts)
    assert runs.auto_killed.metrics[5]["ext/auto/generation_share"] == pytest.approx(share)


def test_it_does_not_replay_where_generation_is_nearly_all_of_a_step(runs):
    assert not any(runs.resting.replayed(step) for step in runs.resting.steps)


def test_it_does_not_thin_where_generation_runs_beside_training(runs):
    run = runs.separate_async
    assert "auto leaves ext.majority_ratio off. In separate_async" in run.log
    assert not any(is_thinned(run, step) for step in run.steps)


@pytest.mark.parametrize("run", ["auto_killed", "fast_killed", "resting"], indirect=True)
def test_no_prompt_comes_twice_in_a_batch(run):
    for event in run.events("fresh"):
        groups = episodes_by_prompt(event["rows"]).values()
        assert len({question(rows[0]) for rows in groups}) == len(groups)


def test_with_slow_training_it_settles_and_thins(runs):
    run = runs.fast_killed
    assert run.metrics[5]["ext/auto/generation_share"] < 0.5
    assert [run.metrics[step]["ext/auto/thinning"] for step in run.steps] == [0, 0, 0, 0, 1, 1]
    assert [is_thinned(run, step) for step in run.steps] == [False] * 4 + [True] * 2


def test_keys_that_the_user_sets_win(runs):
    run = runs.fast_killed
    assert run.prefixes and any(run.replayed(step) for step in run.steps)


def test_a_pinned_share_decides_from_the_first_step(runs):
    run = runs.auto_separate
    assert all(values["ext/auto/thinning"] == values["ext/auto/settled"] == 1 for values in run.metrics.values())
    assert any(is_thinned(run, step) for step in run.steps)


@pytest.mark.parametrize("run", AUTO_RUNS, indirect=True)
def test_a_step_has_stock_verls_groups_and_optimizer_steps(run):
    for step in run.steps:
        assert len(episodes_by_prompt(run.rows("fresh", step))) == 8
        assert len(run.mini_batches(step)) == run.metrics[step]["ext/optimizer_steps"] == 2
        assert run.metrics[step]["ext/groups/ignored"] == 0


def test_prompts_without_signal_rest_and_come_back(runs):
    run = runs.resting
    turns = Counter(text for step in run.steps for text in sent(run, step))
    first = episodes_by_prompt(run.rows("fresh", 1) + run.rows("fresh", 2)).values()
    flat, mixed = ([turns[question(rows[0])] for rows in first if len(set(map(passed, rows))) == n] for n in (1, 2))
    assert sum(values["ext/prompts/rested"] for values in run.metrics.values()) > 0
    assert sum(flat) / len(flat) < sum(mixed) / len(mixed) and min(flat) >= 2


def test_after_a_kill_it_resumes_with_its_memory_and_its_choices(runs):
    before, after = runs.auto_killed, runs.auto_resumed
    assert after.steps == [6, 7] and "the checkpoint remembers 16 prompts" in after.log
    assert [sent(after, step) for step in (6, 7)] == [sent(before, step) for step in (6, 7)]
    names = [name for name in before.metrics[6] if name.startswith(("ext/auto/", "ext/prompts/"))]
    names.remove("ext/auto/generation_share")
    assert {name: after.metrics[6][name] for name in names} == {name: before.metrics[6][name] for name in names}


def test_another_runs_memory_serves_a_dataset_that_has_grown(runs):
    run = runs.fast_killed
    assert "has results for 16 prompts" in run.log
    lines = (runs.auto_killed.checkpoints / "global_step_5/verl_ext/prompts.jsonl").read_text().splitlines()
    assert len({json.loads(line)["key"] for line in lines}) == 16
    assert run.metrics[run.steps[-1]]["ext/prompts/known"] > 16
