"""Each term of the loss keeps stock verl's weight, and a rollout without a baseline has no advantage."""

import json

import pytest
import torch
from harness import reference
from harness.records import episodes_by_prompt, has_advantage, identity, is_padding, passed


@pytest.mark.parametrize("run", ["resting", "thinned"], indirect=True)
def test_one_rollout_of_a_flat_group_carries_the_whole_groups_kl_and_entropy(run):
    """``test_gradients.py`` holds the engine's gradient to these weights, over the whole batch's tokens."""
    n, sessions = run.config.actor_rollout_ref.rollout.n, set()
    for step in run.steps:
        trained = episodes_by_prompt(run.trained(step))
        for uid, rows in episodes_by_prompt(run.rows("fresh", step)).items():
            if not any(map(has_advantage, rows)):
                (row,) = trained[uid]
                assert run.weight(row) == n
                sessions.add(row["session_id"])
    assert len(sessions) > 1


def test_the_entropy_bonus_has_the_weight_that_it_has_over_the_whole_batch(runs):
    run, found, whole = runs.resting, 0, 0
    for step in run.steps[:4]:
        model = reference.load(run.model, run.mini_batches(step)[0][0]["weights"])
        with torch.no_grad():
            whole += float(
                torch.cat([reference.response_entropy(model, row) for row in run.rows("fresh", step)]).mean()
            )
        found += run.metrics[step]["actor/entropy_loss"]
        assert run.metrics[step]["ext/rows/skipped"] > 0
    assert found == pytest.approx(whole, rel=0.03)


def test_geo_mean_has_stock_verls_gradient_over_several_micro_batches(runs):
    run = runs.geo_mean
    assert "auto leaves ext.skip_zero_advantage off" in run.log and "auto leaves ext.majority_ratio off" in run.log
    assert sorted(map(identity, run.trained(1))) == sorted(map(identity, run.rows("fresh", 1)))
    update = run.events("update", 1)[0]
    assert 0 < sum(map(has_advantage, update["rows"])) < len(update["rows"]) == 32
    # In the first update each ratio is 1. Stock verl sums the means of its micro-batches of 8 rows.
    model = reference.load(run.model, update["weights"])
    sum(
        -row["advantages"][0] * reference.response_log_probs(model, row).mean() / 8 for row in update["rows"]
    ).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(update["gradients"], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("step", [2, 3], ids=["NaN", "None"])
def test_the_only_score_of_a_group_gives_no_advantage_as_its_dump_says(runs, step):
    run = runs.geo_mean
    alone = [rows[0] for rows in episodes_by_prompt(run.trained(step)).values() if len(rows) == 1]
    assert len(alone) == 4 and all(map(passed, alone)) and not any(map(has_advantage, alone))
    assert any(map(has_advantage, run.trained(step)))
    lines = map(json.loads, (run.folder / "dumps" / f"{step}.jsonl").read_text().splitlines())
    dumped = {line["uid"]: line["ext"]["advantage"] for line in lines if not is_padding(line)}
    trained = {f"{row['uid']}_{row['session_id']}_0": abs(float(row["advantages"][0])) for row in run.trained(step)}
    assert dumped == pytest.approx(trained)


def test_a_step_whose_scores_are_all_none_has_no_gradient_and_the_run_goes_on(runs):
    run = runs.geo_mean
    assert run.steps == [1, 2, 3, 4, 5] and "64 rows of step 4 have no finite score" in run.log
    updates = run.events("update", 4)
    assert len(updates) == 2 and not any(value.any() for each in updates for value in each["gradients"].values())
    assert any(has_advantage(row) for row in run.rows("update", 5) if not is_padding(row))
