"""What the plugin must leave as it is."""

import json

import torch
from harness.lab import VALIDATION
from harness.records import question

from verl_ext.plugin.workers.grades import GRADE


def test_with_both_methods_disabled_batches_loss_and_weights_are_stocks(runs):
    stock, disabled = runs.stock, runs.disabled
    assert stock.steps == disabled.steps == [1, 2, 3]
    for theirs, ours in zip(stock.events("update"), disabled.events("update"), strict=True):
        assert ours["loss"] == theirs["loss"]
        torch.testing.assert_close(ours["weights"], theirs["weights"], atol=0, rtol=0)
        for their_row, our_row in zip(theirs["rows"], ours["rows"], strict=True):
            assert our_row.keys() == their_row.keys()
            extra_fields = {name: value for name, value in our_row["extra_fields"].items() if name != GRADE}
            our_row = {**our_row, "extra_fields": extra_fields}
            # The server's rounding depends on which requests it batched. The others are a random id, and timings.
            torch.testing.assert_close(our_row["rollout_log_probs"], their_row["rollout_log_probs"], atol=1e-5, rtol=0)
            for name in their_row.keys() - {"rollout_log_probs", "uid", "metrics"}:
                same = torch.equal if isinstance(their_row[name], torch.Tensor) else lambda a, b: a == b
                assert same(our_row[name], their_row[name]), name


def test_only_a_job_with_ext_has_ext_metrics(runs):
    ours, theirs = runs.disabled.metrics[3], runs.stock.metrics[3]
    assert {name for name in ours if not name.startswith("ext/")} == theirs.keys()
    assert ours["ext/groups/complete"] == 8
    assert "verl_ext 0" not in runs.stock.log
    assert "replay is off; prefix sampling is off" in runs.disabled.log


def test_validation_is_never_prefixed_replayed_or_observed(runs):
    run = runs.one_rank
    validations = run.events("validation")
    assert len(validations) == 4
    for event in validations:
        assert [question(row) for row in event["rows"]] == VALIDATION
        assert not any("verl_ext" in row or "agent_name" in row for row in event["rows"])
    assert not {question(row) for step in run.steps for row in run.trained(step)} & set(VALIDATION)
    for step in run.steps:
        assert (run.metrics[step]["ext/groups/complete"], run.metrics[step]["ext/groups/ignored"]) == (8, 0)


def test_rollout_dumps_hold_the_whole_fresh_batch(runs):
    run = runs.one_rank
    for step in run.steps:
        lines = (run.folder / "dumps" / f"{step}.jsonl").read_text().splitlines()
        assert {json.loads(line)["uid"] for line in lines} == {row["key"] for row in run.rows("fresh", step)}
