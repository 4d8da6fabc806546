import pytest
import torch
from verl.utils import tensordict_utils as tu
from verl.utils.dataset.rl_dataset import collate_fn

from verl_ext.choices import configure
from verl_ext.core.prefix.cuts import Trajectory
from verl_ext.core.prefix.scheduler import Job
from verl_ext.core.records import Bucket, Setup
from verl_ext.core.step import TrainingStep
from verl_ext.core.store import MemoryStore
from verl_ext.plugin.driver.prompts import next_batch, to_prompt, with_prefixes
from verl_ext.plugin.rows import to_rows


def row(name):
    return {"uid": name, "raw_prompt": [{"content": name}], "agent_name": f"loop-{name}", "flag": torch.zeros(1)}


@pytest.mark.parametrize("jobs", [1, 3, 7])
def test_any_number_of_jobs_makes_a_batch_that_divides_among_eight_workers(jobs):
    step = TrainingStep(configure("prefix"), Setup(16, 5), MemoryStore())
    for index in range(jobs):
        prompt = to_prompt(row(f"job{index}"), 5)
        step.scheduler.waiting.append(Job(prompt, Bucket.HARD, Trajectory([[1] * (2 + index)]), born=0))
    batch = next_batch(step, 16, fetch=lambda: tu.get_tensordict(collate_fn([row(f"new{i}") for i in range(16)])))
    chunks = [to_rows(chunk) for chunk in with_prefixes(batch, step.queue.flights, "single_turn_agent").chunk(8)]
    assert [len(chunk) for chunk in chunks] == [2] * 8
    names = [*(f"job{i}" for i in range(jobs)), *(f"new{i}" for i in range(16 - jobs))]
    sent = [each for chunk in chunks for each in chunk]
    assert [each["verl_ext"]["agent_name"] for each in sent] == [f"loop-{name}" for name in names]
    assert [bool(each["verl_ext"]["opening"]) for each in sent] == [name.startswith("job") for name in names]
    assert [each["agent_name"] for each in to_rows(batch)] == [f"loop-{name}" for name in names]  # verl's copy
