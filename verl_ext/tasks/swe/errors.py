"""Why an episode has no grade. Neither error says anything about the agent's work, so neither may become a 0."""


class SandboxError(RuntimeError):
    """The infrastructure failed."""


class TaskError(SandboxError):
    """The task can't be graded as it is written, whatever the agent does."""
