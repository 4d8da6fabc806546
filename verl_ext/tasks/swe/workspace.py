"""One episode's sandbox, from first command to grade, and the sharing of a prefix among siblings."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, suppress
from typing import Any, TypeVar

from verl_ext.config import SweConfig
from verl_ext.tasks.swe import tools
from verl_ext.tasks.swe.failures import NodeFull, SandboxError
from verl_ext.tasks.swe.grading.changes import Changes
from verl_ext.tasks.swe.grading.grade import Verdict, grade
from verl_ext.tasks.swe.repository import Base
from verl_ext.tasks.swe.sandbox.base import Sandbox
from verl_ext.tasks.swe.sandbox.limits import with_room
from verl_ext.tasks.swe.task import SweTask

T = TypeVar("T")
Action = tuple[str, dict[str, Any]]


@functools.cache
def _threads(count: int) -> ThreadPoolExecutor:
    """Apart from the event loop's own threads, which verl needs for tokenizing."""
    return ThreadPoolExecutor(count, thread_name_prefix="sandbox")


class Runner:
    """A sandbox that starts at its first use, and the actions that it has run. Close it before its base."""

    def __init__(self, base: Base) -> None:
        self.base, self.config = base, base.config
        self.sandbox: Sandbox | None = None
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
            self.sandbox = self.base.stages.for_agent.above()
        return self.sandbox

    def execute(self, action: Action) -> None:
        self.done.append((action, with_room(lambda: self._attempt(action), self.config)))

    def _attempt(self, action: Action) -> str:
        """A sandbox that is stopped for the node's sake is dropped, and rebuilt by the next attempt."""
        try:
            for earlier, observation in self.done if self.sandbox is None else ():
                if self._call(earlier).rpartition("\n")[2] != observation.rpartition("\n")[2]:
                    raise SandboxError("The node was full, and in a new sandbox an earlier command ended differently.")
            return self._call(action)
        except NodeFull:
            self.close()
            self.sandbox = None
            raise

    def _call(self, action: Action) -> str:
        sandbox = self.started()
        try:
            return tools.call(sandbox, *action)
        except SandboxError as error:
            # An agent that deletes its own shell is graded like any other: a crash would spare it the 0.
            if isinstance(error, NodeFull) or not self.done or _works(sandbox):
                raise
            with closing(self.base.stages.for_agent.above()) as untouched:
                if not _works(untouched):
                    raise
            return "Error: an earlier command broke the sandbox, and no shell starts in it any more."

    def become_copy_of(self, other: "Runner") -> None:
        with suppress(SandboxError):  # the actions are then executed again instead
            if other.sandbox is not None and other.error is None:
                self.sandbox = other.sandbox.copy()
                self.done = list(other.done)

    def close_and_grade(self) -> Verdict:
        if self.sandbox is None:
            return grade(self.base, None)
        with closing(Changes(self.sandbox, self.base.stages)) as changes:
            self.sandbox.close()
            return grade(self.base, changes)

    def close(self) -> None:
        if self.sandbox is not None:
            self.sandbox.close()

    async def in_any_case(self, function: Callable[[], None]) -> None:
        self.error = None
        await self.blocking(function)


def _works(sandbox: Sandbox) -> bool:
    try:
        sandbox.run(":", sandbox.config.command_timeout, 200)
    except NodeFull:
        raise
    except SandboxError:
        return False
    return True


_shared_by_group: dict[str, Runner] = {}


class Workspace:
    """Use with ``async with``. A failure of the infrastructure raises ``SandboxError``, then and in later calls.

    The episodes of one ``group`` replay the same actions. The first to reach one executes it in a sandbox that they
    share, and the others are given its observation. At its first action of its own, an episode copies that sandbox.
    """

    def __init__(self, task: SweTask, config: SweConfig, group: str) -> None:
        self._task, self._config, self._group = task, config, group
        self._actions: list[Action] = []
        self._shared: Runner | None = None
        self._is_over = False

    async def __aenter__(self) -> "Workspace":
        self._own = Runner(Base.of(self._task, self._config))
        if self._config.clone_prefix:
            self._shared = _shared_by_group.setdefault(self._group, Runner(self._own.base))
            self._shared.users += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._own.in_any_case, self._own.base.close)
            stack.push_async_callback(self._own.in_any_case, self._own.close)
            stack.push_async_callback(self._leave_shared)
            self._is_over = True
            async with self._own.lock:  # if one call of a turn failed, the next may be under way
                pass

    async def act(self, name: str, arguments: dict[str, Any], replayed: bool = False) -> str:
        action = (name, arguments)
        async with self._own.lock:  # the calls of one turn run in their order
            if self._is_over:
                raise SandboxError("The episode is over.")
            observation = await self._act_with_siblings(action) if replayed else None
            if observation is None:
                await self._take_own_sandbox()
                await self._own.blocking(self._own.execute, action)
                observation = self._own.done[-1][1]
            self._actions.append(action)
            return observation

    async def passes(self) -> bool:
        """This ends the episode: its sandbox is closed before the tests start."""
        self._is_over = True
        await self._take_own_sandbox()
        return bool(await self._own.blocking(self._own.close_and_grade))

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
                await shared.in_any_case(shared.close)
