"""Translates between verl's batches of prompts and the step's requests."""

from collections.abc import Callable, Mapping
from typing import Any

import ray
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.utils.dataset.rl_dataset import collate_fn

from verl_ext.core.records import Prefix, Prompt, Request
from verl_ext.core.step import TrainingStep
from verl_ext.errors import ExtError
from verl_ext.plugin.rows import to_rows
from verl_ext.plugin.workers import AGENT_NAME
from verl_ext.plugin.workers.agent_loop import COLUMN, pack_job


def to_prompt(row: Mapping[str, Any], group_size: int) -> Prompt:
    return Prompt(row["uid"], row, int(row.get("__rollout_n__", group_size)))


def next_batch(step: TrainingStep, count: int, fetch: Callable[[], TensorDict]) -> TensorDict:
    """The step's next ``count`` prompts. Where nothing is displaced, this is the very batch that verl fetched."""
    fetched: list[TensorDict] = []
    uids: list[str] = []

    def fetch_prompts() -> list[Prompt]:
        fetched.append(fetch())
        prompts = [to_prompt(row, step.setup.group_size) for row in to_rows(fetched[-1])]
        uids.extend(prompt.uid for prompt in prompts)
        return prompts

    requests = step.plan_prompts(count, fetch_prompts)
    if len(fetched) == 1 and [each.uid for each in requests] == uids:
        return fetched[0]
    return tu.get_tensordict(collate_fn([{**each.prompt.row, "uid": each.uid} for each in requests if each.prompt]))


def with_prefixes(batch: TensorDict, flights: Mapping[str, Request], default_agent: str) -> TensorDict:
    """The batch as the agent workers get it. What verl stores of it stays stock, so stock verl can resume it."""
    jobs = []
    for row in to_rows(batch.select("uid", "agent_name", strict=False)):
        request = flights.get(row["uid"])
        jobs.append(pack_job(row.get("agent_name", default_agent), request.prefix if request else Prefix()))
    more = tu.get_tensordict({COLUMN: jobs}, {"agent_name": AGENT_NAME})
    # Even a shallow clone of the batch, or an assignment, would copy a column cell by cell.
    return TensorDict({**dict(batch.items()), **dict(more.items())}, batch.batch_size)


def require_plugin(agent_workers: list[Any]) -> None:
    """verl only logs an episode's error, so a node without the plugin would quietly lose its share of each batch."""

    def has_plugin(_: Any, name: str) -> bool:
        from verl.experimental.agent_loop.agent_loop import _agent_loop_registry

        return name in _agent_loop_registry

    if not all(ray.get([worker.__ray_call__.remote(has_plugin, AGENT_NAME) for worker in agent_workers])):
        raise ExtError("An agent worker runs on a node where verl did not load verl_ext. Install it on every node.")
