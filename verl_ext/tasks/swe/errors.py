"""Why an episode has no grade, and warnings that would otherwise come with every episode."""

import functools
import logging


class SandboxError(RuntimeError):
    """The infrastructure failed. It says nothing about the agent's work, so it must never become a 0."""


class TaskError(SandboxError):
    """The task can't be graded as it is written, whatever the agent does."""


@functools.cache
def say_once(message: str) -> None:
    logging.getLogger(__name__).warning(f"verl_ext: {message}")
