"""Starts the CPU rollout server for verl, and sends it the trainer's weights."""

import os
from collections.abc import Iterable
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica
from verl.workers.rollout.utils import ensure_async_iterator

from verl_ext.cpu.platform import join_process_group
from verl_ext.cpu.server import CpuServer
from verl_ext.errors import ExtError


def _server_name(replica_rank: int) -> str:
    return f"cpu_rollout_server_{replica_rank}"


class CpuReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        if self.world_size != 1:
            raise ExtError("A CPU rollout replica is one process: set actor_rollout_ref.rollout.*_parallel_size=1.")
        name = _server_name(self.replica_rank)
        actor = ray.remote(CpuServer).options(name=name, num_cpus=0, max_concurrency=self.max_concurrency)
        server = actor.remote(self.config, self.model_config, self.replica_rank)
        self.servers, self._server_handle, self._server_address = [server], server, name


class CpuServerAdapter(BaseRollout):
    """Lives in the worker that holds the weights for one replica."""

    is_leader_rank = True

    def __init__(self, *args: Any, replica_rank: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.replica_rank = int(os.environ["RANK"]) if replica_rank is None else replica_rank
        join_process_group()

    async def update_weights(
        self,
        weights: Iterable[tuple[str, torch.Tensor]],
        global_steps: int | None = None,
        peft_config: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if peft_config is not None:
            raise ExtError("The CPU rollout server takes no adapters: set actor_rollout_ref.model.lora.merge=true.")
        state = {name: tensor.detach().clone() async for name, tensor in ensure_async_iterator(weights)}
        await ray.get_actor(_server_name(self.replica_rank)).load_weights.remote(state, global_steps)

    async def resume(self, tags: list[str]) -> None:
        pass

    async def release(self) -> None:
        pass
