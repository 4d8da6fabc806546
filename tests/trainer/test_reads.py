"""What the driver takes out of TransferQueue for the plugin, and what the ranks fetch."""

from collections import Counter

import torch


def reads(run, step):
    return sum(
        (Counter(dict.fromkeys(event["fields"], event["size"])) for event in run.events("read", step)), Counter()
    )


def test_the_only_tensors_read_are_the_trajectories_that_become_jobs(runs):
    run = runs.one_rank
    for step in run.steps:
        assert reads(run, step) == Counter(extra_fields=64, input_ids=run.metrics[step]["ext/prefix/jobs/queued"])


def test_behind_a_users_sampler_scores_are_read_from_the_rows(runs):
    run = runs.separate_async
    assert all(reads(run, step)["rm_scores"] >= 64 for step in run.steps)


def test_a_rank_fetches_only_the_tensors_that_its_pass_uses(runs):
    run = runs.one_rank
    tensors = {name for name, value in run.rows("sent")[0].items() if isinstance(value, torch.Tensor) and value.dim()}
    tensors.remove("dummy_tensor")  # one byte, from verl's dataset
    forward = {"input_ids", "position_ids", "loss_mask"}
    update = forward | {"prompts", "responses", "response_mask", "old_log_probs", "advantages"}
    assert tensors >= update | {"rm_scores", "returns", "entropy"}
    for kind, used in (("inferred", forward), ("update", update)):
        assert {frozenset(tensors.intersection(event["fields"])) for event in run.events(kind)} == {frozenset(used)}
        assert not {"raw_prompt", "extra_info", "verl_ext"}.intersection(run.events(kind)[-1]["fields"])
