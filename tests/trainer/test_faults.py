"""Training goes on through broken rollouts and rewards. ``harness.user_code`` lists which step has which fault."""

import math

from harness.records import episodes_by_prompt, is_padding

BROKEN = ("crash", "reward raises", "reward is NaN", "empty")


def test_every_step_has_a_finite_loss_and_gradient(runs):
    run = runs.faults
    assert run.steps == list(range(1, 11))
    assert {event["fault"] for event in run.events("episode")} == {None, "no budget", "fails", *BROKEN}
    for update in run.events("update"):
        assert math.isfinite(update["loss"])
        assert all(value.isfinite().all() for value in update["gradients"].values())


def test_broken_episodes_are_never_trained_on_or_kept(runs):
    run = runs.faults
    broken = {f"{event['uid']}_{event['session']}_0" for event in run.events("episode") if event["fault"] in BROKEN}
    assert not broken & {f"{row['uid']}_{row['session_id']}_0" for row in run.rows("update")}
    assert not broken & {key for event in run.events("stored") for key in event["tags"]}


def test_groups_with_a_broken_episode_are_ignored(runs):
    run = runs.faults
    for step in (2, 3, 4, 5, 9):
        spoiled = {event["uid"] for event in run.events("episode", step) if event["fault"] in BROKEN}
        assert spoiled
        assert run.metrics[step]["ext/groups/ignored"] == len(spoiled)
        assert run.metrics[step]["ext/groups/complete"] == 8 - len(spoiled)


def test_a_prefix_that_would_use_up_the_budget_is_not_replayed(runs):
    run = runs.faults
    jobs = episodes_by_prompt(run.rows("fresh", 6)).keys() & run.prefixes.keys()
    assert run.metrics[6]["ext/prefix/fallbacks"] == 8 * len(jobs) > 0
    assert all(row["response_mask"].tolist() == [1] for row in run.rows("fresh", 6))
    emas = [name for name in run.metrics[6] if name.endswith("/ema")]
    assert [run.metrics[6][name] for name in emas] == [run.metrics[5][name] for name in emas]


def test_a_step_without_signal_takes_its_optimizer_steps_with_zero_gradient(runs):
    for step in (8, 9):
        updates = runs.faults.events("update", step)
        assert len(updates) == 2
        for update in updates:
            assert all(map(is_padding, update["rows"]))
            assert not any(value.any() for value in update["gradients"].values())
