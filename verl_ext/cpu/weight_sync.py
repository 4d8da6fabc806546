"""Carries weights to the standalone rollout replicas of separate_async, where a cluster would use NCCL."""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from verl_ext.cpu.launch import SCRATCH_VARIABLE


@CheckpointEngineRegistry.register("cpu_file")
class FileTransport(CheckpointEngine):
    """The first trainer rank writes one file for each sync, and every replica reads it."""

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self.is_master = is_master

    def prepare(self) -> dict[str, Any]:
        return {}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict]
    ) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        name = f"weights-{uuid.uuid4().hex}"
        return {"name": [name] * actor_wg_world_size}, {"name": [name] * rollout_world_size}

    def init_process_group(self, name: str) -> None:
        self.path = Path(os.environ[SCRATCH_VARIABLE], name)

    async def send_weights(self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None) -> None:
        state = {name: tensor.detach().clone() for name, tensor in weights}  # every rank takes part in the gather
        if self.is_master:
            torch.save(state, self.path.with_suffix(".tmp"))
            self.path.with_suffix(".tmp").rename(self.path)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, torch.Tensor]]:
        while not self.path.exists():
            await asyncio.sleep(0.02)
        for item in torch.load(self.path, weights_only=True).items():
            yield item

    def finalize(self) -> None:
        if self.is_master:
            self.path.unlink()
