"""What users stored with 4585b63. The fixture has a checkpoint of a thinned run, without the weights.
Never regenerate it."""

import json

from harness.records import is_padding, question


def saved(run):
    return json.loads((run.folder.parent / "release/global_step_2/verl_ext/state.json").read_text())["state"]


def test_its_checkpoint_resumes_under_another_choice_and_draws_from_its_pool(runs):
    run = runs.from_release
    pooled = {each["keys"][0]: each for each in saved(run)["pool"]["rollouts"]}
    drawn = [pooled[f"{row['uid']}_{row['session_id']}_0"] for row in run.replayed(3)]
    assert run.steps == [3] and len(drawn) == run.metrics[3]["ext/rows/fresh"] > 0
    assert any(each["weight"] > 1 for each in drawn)
    assert run.metrics[3]["ext/replay/age_max"] == max(3 - each["born"] for each in drawn)
    assert not any(is_padding(row) and row["response_mask"].any() for row in run.rows("update"))


def test_its_waiting_jobs_go_out_with_their_prefixes(runs):
    run = runs.from_release
    jobs = saved(run)["rollouts"]["scheduler"]["waiting"]
    sent = [run.prefixes[row["uid"]] for row in run.rows("dispatch", 3) if row["uid"] in run.prefixes]
    assert len(sent) == len(jobs) > 0
    assert all(prefix == job["trajectory"]["turns"][0][: len(prefix)] for prefix, job in zip(sent, jobs, strict=True))


def test_waiting_prompts_get_the_column_that_the_dataset_has_gained(runs):
    run = runs.from_release
    assert [row["topic"] for row in run.rows("dispatch")] == [f"topic {question(row)}" for row in run.rows("dispatch")]
    assert set(saved(run)["rollouts"]["delayed"]) <= {row["uid"] for row in run.rows("dispatch")}
    assert "gained the columns ['topic']" in run.log and "6 go on" in run.log
