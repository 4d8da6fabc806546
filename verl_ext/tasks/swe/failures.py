"""Why an episode has no grade, and warnings that would otherwise come with every episode."""

import functools
import logging
from collections.abc import Callable


class SandboxError(RuntimeError):
    """The infrastructure failed. It says nothing about the agent's work, so it must never become a 0."""


class TaskError(SandboxError):
    """The task can't be graded as it is written, whatever the agent does."""


class NodeFull(SandboxError):
    """A command was stopped within its own limits. Another try may work once ``has_room``, if that is given."""

    def __init__(self, message: str, has_room: Callable[[], bool] | None = None) -> None:
        super().__init__(message)
        self.has_room = has_room

    def __reduce__(self) -> tuple[type, tuple]:
        return NodeFull, self.args  # has_room is of no use in another process


@functools.cache
def say_once(message: str) -> None:
    logging.getLogger(__name__).warning(f"verl_ext: {message}")
