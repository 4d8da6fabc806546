"""One task, as it is stored in a dataset row's ``extra_info.swe``."""

import posixpath
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from verl_ext.tasks.swe.failures import TaskError

WORKDIR = "/testbed"
STATUSES = ("PASSED", "FAILED", "ERROR", "SKIPPED", "XFAIL", "XPASS")
R2E_SCRIPT = "{ [ -e r2e_tests ] || ln -s /r2e_tests r2e_tests; } && bash run_tests.sh"
"""The ``test_script`` of every R2E-Gym task. Its images keep the tests in /r2e_tests."""


class SweTask(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    image: str | None = None
    """A container image with the repository in /testbed."""
    repo: str | None = None
    """Or a folder that every node can read, which appears at /testbed and is never written to."""
    shell_setup: str = ""
    """Shell code that runs before each command, such as activating an environment."""
    hidden: list[str] = []
    """Paths that are deleted from the agent's sandbox, and from its history."""
    protected: list[str] = []
    """Glob patterns whose changes are discarded before grading, on top of the usual ones."""
    test_files: dict[str, str] = {}
    """Path -> text, written just before the tests run."""
    test_script: str
    expected: dict[str, str] | None = None
    """Test -> its status in pytest's summary once the task is solved. This is R2E-Gym's rule."""
    swebench: dict[str, Any] | None = None
    """Or the columns of a SWE-bench row, for its own rule."""
    patch: str | None = None
    """The task's own fix, as a diff. Only ``verl-ext swe verify`` reads it."""

    @field_validator("expected")
    @classmethod
    def _has_known_statuses(cls, expected: dict[str, str] | None) -> dict[str, str] | None:
        for test, status in (expected or {}).items():
            if status.strip().upper() not in STATUSES:
                raise ValueError(f"the status {status!r} of {test!r} is none of {', '.join(STATUSES)}")
        return expected and {test: status.strip().upper() for test, status in expected.items()}

    @model_validator(mode="after")
    def _is_complete(self) -> "SweTask":
        if not (self.image or self.repo):
            raise ValueError("a task needs an image or a repo")
        if bool(self.expected) == bool(self.swebench):
            raise ValueError("a task needs either the expected test statuses or SWE-bench's columns")
        for path in map(PurePosixPath, self.test_files):
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"the test file {str(path)!r} is not inside the repository")
        return self

    def repo_folder(self) -> Path:
        if not (folder := Path(str(self.repo)).resolve()).is_dir():
            raise TaskError(f"The task's repo {self.repo} is not a folder on this machine.")
        return folder

    def hidden_paths(self) -> list[str]:
        """Relative for those in the repository, and absolute for the others."""
        paths = (posixpath.normpath(posixpath.join(WORKDIR, path)) for path in self.hidden if path)
        return [path.removeprefix(f"{WORKDIR}/") for path in paths]


def problems_of(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, each['loc']))} {each['msg']}".strip() for each in error.errors())


def read_task(stored: str) -> SweTask:
    try:
        return SweTask.model_validate_json(stored)
    except ValidationError as error:
        raise TaskError(f"extra_info.swe is not a task: {problems_of(error)}") from None
