"""One episode's sandbox, from first command to grade, and the sharing of a prefix among siblings."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from verl_ext.config import SweConfig
from verl_ext.tasks.swe import repository, tools
from verl_ext.tasks.swe.grading import grade
from verl_ext.tasks.swe.sandbox import Sandbox, SandboxError
from verl_ext.tasks.swe.task import SweTask

T = TypeVar("T")
Action = tuple[str, dict[str, Any]]


@functools.cache
def _threads(count: int) -> ThreadPoolExecutor:
    """Apart from the event loop's own threads, which verl needs for tokenizing."""
    return ThreadPoolExecutor(count, thread_name_prefix="sandbox")


class _Runner:
    """A sandbox that starts at its first use, and the actions that it has run."""

    def __init__(self, task: SweTask, config: SweConfig) -> None:
        self.task, self.config = task, config
        self.sandbox: Sandbox | None = None
        self.base_tree = ""
        self.done: list[tuple[Action, str]] = []
        self.error: SandboxError | None = None
        self.lock = asyncio.Lock()
        self.users = 0

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        if self.error is not None:  # siblings needn't each wait for the same failure
            raise self.error
        future = asyncio.get_running_loop().run_in_executor(
            _threads(self.config.max_parallel_commands), function, *args
        )
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            await asyncio.wait([future])  # a thread can't be stopped, and its sandbox can't be removed under it
            raise
        except SandboxError as error:
            self.error = error
            raise

    def started(self) -> Sandbox:
        if self.sandbox is None:
            self.sandbox, self.base_tree = repository.open_for_agent(self.task, self.config)
        return self.sandbox

    def execute(self, action: Action) -> None:
        self.done.append((action, tools.call(self.started(), *action)))

    def become_copy_of(self, other: "_Runner") -> None:
        with suppress(SandboxError):  # the actions are then executed again instead
            self.sandbox, self.base_tree = repository.copy_of(other.started()), other.base_tree
            self.done = list(other.done)

    async def close(self) -> None:
        self.error = None
        if self.sandbox is not None:
            await self.blocking(self.sandbox.close)


_shared_by_group: dict[str, _Runner] = {}


class Workspace:
    """Use with ``async with``. A failure of the infrastructure raises ``SandboxError``, then and in later calls.

    The episodes of one ``group`` replay the same actions. The first to reach one executes it in a sandbox that they
    share, and the others are given its observation. At its first action of its own, an episode copies that sandbox.
    """

    def __init__(self, task: SweTask, config: SweConfig, group: str) -> None:
        self._own = _Runner(task, config)
        self._group = group
        self._actions: list[Action] = []
        self._shared: _Runner | None = None

    async def __aenter__(self) -> "Workspace":
        if self._own.config.clone_prefix:
            self._shared = _shared_by_group.setdefault(self._group, _Runner(self._own.task, self._own.config))
            self._shared.users += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._leave_shared()
        finally:
            await self._own.close()

    async def act(self, name: str, arguments: dict[str, Any], replayed: bool = False) -> str:
        action = (name, arguments)
        async with self._own.lock:  # the calls of one turn run in their order
            observation = await self._act_with_siblings(action) if replayed else None
            if observation is None:
                await self._take_own_sandbox()
                await self._own.blocking(self._own.execute, action)
                observation = self._own.done[-1][1]
            self._actions.append(action)
            return observation

    async def passes(self) -> bool:
        own = self._own
        await self._take_own_sandbox()
        patch: bytes | None = b""
        if own.sandbox is not None:
            patch = await own.blocking(repository.read_patch, own.sandbox, own.base_tree)
        return patch is not None and await own.blocking(grade, own.task, own.config, patch)

    async def _act_with_siblings(self, action: Action) -> str | None:
        if (shared := self._shared) is None:
            return None
        async with shared.lock:
            if len(shared.done) == len(self._actions):
                await shared.blocking(shared.execute, action)
        shared_action, observation = shared.done[len(self._actions)]
        return observation if shared_action == action else None

    async def _take_own_sandbox(self) -> None:
        if (shared := self._shared) is not None and self._actions:
            async with shared.lock:
                if len(shared.done) == len(self._actions):
                    await self._own.blocking(self._own.become_copy_of, shared)
        await self._leave_shared()
        for action in self._actions[len(self._own.done) :]:
            await self._own.blocking(self._own.execute, action)

    async def _leave_shared(self) -> None:
        shared, self._shared = self._shared, None
        if shared is not None:
            shared.users -= 1
            if not shared.users:
                del _shared_by_group[self._group]
                await shared.close()
