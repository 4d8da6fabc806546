"""Two recipes, shrunk by overrides alone, with data from ``verl-ext prepare``."""

import pytest
from harness.records import passed
from transformers import AutoTokenizer


@pytest.mark.parametrize("run", ["math_recipe", "swe_recipe"], indirect=True)
def test_a_recipe_trains_the_groups_with_signal_under_auto_and_saves(run):
    assert run.config.ext.name == "auto" and not any(
        "ext" in each.partition("=")[0].split(".") for each in run.arguments
    )
    for metrics in map(run.metrics.get, run.steps):
        assert metrics["actor/grad_norm"] > 0
        assert metrics["ext/rows/fresh"] == 4 * sum(metrics[f"ext/groups/passes/{passes}"] for passes in (1, 2, 3))
    assert (run.checkpoints / f"global_step_{run.steps[-1]}" / "verl_ext" / "state.json").exists()


def test_the_math_reward_grades_in_verls_reward_worker(runs):
    tokenizer = AutoTokenizer.from_pretrained(runs.math_recipe.model)
    for row in runs.math_recipe.rows("fresh"):
        text = tokenizer.decode(row["responses"], skip_special_tokens=True)
        assert passed(row) == (text.lstrip("0") == row["reward_model"]["ground_truth"])
        assert row["extra_fields"]["reward_extra_info"]["grader_error"] == 0


def test_the_swe_recipe_is_graded_by_the_tasks_tests(runs):
    assert runs.swe_recipe.metrics[1]["ext/groups/passes/2"] == 2


def test_the_swe_recipe_validates_a_problem_that_is_longer_than_its_prompts(runs):
    assert runs.swe_recipe.metrics[1]["val-core/long/acc/mean@1"] == 1
    assert "its problem was cut to data.max_prompt_length=24" in runs.swe_recipe.log


def test_a_validation_in_which_every_episode_crashes_stops_with_the_cause(runs):
    run = runs.no_validation
    assert run.status == 1 and "empty list as keys" not in run.log
    assert "errors:\n  1 x SandboxError: ext.swe.backend=docker needs tasks with an image" in run.log


def test_the_swe_recipe_stops_if_no_sandbox_starts(runs):
    run = runs.no_sandboxes
    assert run.status == 1 and not run.steps
    assert "needs tasks with an image" in run.log
    assert "prompts crashed while a step waited for its batch" in run.log
