"""Holds back the rest of a group until its pilot has shown that it is worth rolling."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from verl_ext.core.prompts.pilots import ends_group
from verl_ext.plugin.workers.grades import latest_score

PILOT = "verl_ext_pilot"
"""The column that carries each prompt's pilot size out."""


class Pilot:
    def __init__(self, size: int) -> None:
        self._size = size
        self._scores: list[float | None] = []
        self._decided = asyncio.Event()

    def note(self, score: float | None) -> None:
        """The others start as soon as two scores differ, without waiting for the pilot's longest rollout."""
        self._scores.append(score)
        if len(self._scores) == self._size or not ends_group(self._scores):
            self._decided.set()

    async def ends_group(self) -> bool:
        await self._decided.wait()
        return ends_group(self._scores)


def piloting(run_agent_loop: Callable) -> Callable:
    """verl starts all of a prompt's episodes at once in one worker, and gives them one ``trajectory`` dict."""

    @functools.wraps(run_agent_loop)
    async def run(worker: Any, sampling_params: dict, trajectory: dict, **kwargs: Any) -> Any:
        if not (size := kwargs.pop(PILOT, 0)):
            return await run_agent_loop(worker, sampling_params, trajectory, **kwargs)
        pilot = trajectory.setdefault(PILOT, Pilot(size))
        if kwargs["session_id"] >= size:
            return (
                None
                if await pilot.ends_group()
                else await run_agent_loop(worker, sampling_params, trajectory, **kwargs)
            )
        score = None
        try:
            output = await run_agent_loop(worker, sampling_params, trajectory, **kwargs)
            score = latest_score.get()
        finally:
            pilot.note(score)
        return output

    return run
