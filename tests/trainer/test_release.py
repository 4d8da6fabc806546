"""Checkpoints that the releases 4585b63 and 461fa60 wrote, under choices that are gone. Never regenerate them."""

import json
from pathlib import Path

from harness.records import is_padding, question


def saved(run):
    return json.loads(Path(run.config.trainer.resume_from_path, "verl_ext/state.json").read_text())["state"]


def test_format_1_resumes_under_another_choice_and_draws_from_its_pool(runs):
    run = runs.from_4585b63
    pooled = {each["keys"][0]: each for each in saved(run)["pool"]["rollouts"]}
    drawn = [pooled[f"{row['uid']}_{row['session_id']}_0"] for row in run.replayed(3)]
    assert run.steps == [3] and len(drawn) == run.metrics[3]["ext/rows/fresh"] > 0
    assert any(each["weight"] > 1 for each in drawn)
    assert run.metrics[3]["ext/replay/age_max"] == max(3 - each["born"] for each in drawn)
    assert not any(is_padding(row) and row["response_mask"].any() for row in run.rows("update"))


def test_its_waiting_jobs_go_out_with_their_prefixes(runs):
    run = runs.from_4585b63
    jobs = saved(run)["rollouts"]["scheduler"]["waiting"]
    sent = [run.prefixes[row["uid"]] for row in run.rows("dispatch", 3) if row["uid"] in run.prefixes]
    assert len(sent) == len(jobs) > 0
    assert all(prefix == job["trajectory"]["turns"][0][: len(prefix)] for prefix, job in zip(sent, jobs, strict=True))


def test_waiting_prompts_get_the_column_that_the_dataset_has_gained(runs):
    run = runs.from_4585b63
    assert [row["topic"] for row in run.rows("dispatch")] == [f"topic {question(row)}" for row in run.rows("dispatch")]
    assert set(saved(run)["rollouts"]["delayed"]) <= {row["uid"] for row in run.rows("dispatch")}
    assert "gained the columns ['topic']" in run.log and "6 go on" in run.log


def test_format_2_resumes_with_its_pool_and_its_memory(runs):
    run = runs.from_461fa60
    parts = saved(run)["parts"]
    pooled = {key for each in parts["replay"]["rollouts"] for key in each["keys"]}
    assert run.steps == [5, 6, 7] and 'ext.name ("thin_gate_decay" -> "thin")' in run.log
    assert f"with {len(pooled)} pooled rows" in run.log
    assert {f"{row['uid']}_{row['session_id']}_0" for row in run.replayed(5)} & pooled
    assert f"remembers {parts['prompts']['results']['$results']} prompts" in run.log


def test_its_groups_in_flight_arrive_and_the_prefixed_one_has_no_loss_on_its_prefix(runs):
    run = runs.from_461fa60
    flights = {each["uid"]: each for each in saved(run)["parts"]["groups"]["flights"]}
    rows = [row for row in run.rows("fresh") if row["uid"] in flights]
    assert {row["uid"] for row in rows} == flights.keys() and any(each["bucket"] for each in flights.values())
    for row in rows:
        prefix = flights[row["uid"]]["prefix"]["opening"]
        assert row["responses"][: len(prefix)].tolist() == prefix
        assert row["response_mask"].tolist() == [0] * len(prefix) + [1] * (len(row["responses"]) - len(prefix))
