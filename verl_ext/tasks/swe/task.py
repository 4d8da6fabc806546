"""One task, as it is stored in a dataset row's ``extra_info.swe``."""

from pathlib import PurePosixPath
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

PROTECTED = ["pytest.py", "pytest/*", "_pytest/*"] + [
    f"{folder}{pattern}"
    for folder in ("", "*/")
    for pattern in (
        *("tests/*", "test_*.py", "*_test.py", "conftest.py"),
        *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg", "pyproject.toml"),
        *("sitecustomize.py", "usercustomize.py", "*.pth", "*.pyc", "*.dist-info/*", "*.egg-info/*", ".venv/*"),
    )
]
"""Tests, and the files through which a test run can be reconfigured or replaced."""


class SweTask(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    image: str | None = None
    """A container image with the repository in /testbed."""
    repo: str | None = None
    """Or a folder that every node can read, which is copied to /testbed."""
    shell_setup: str = ""
    """Shell code that runs before each command, such as activating an environment."""
    hidden: list[str] = []
    """Paths that are deleted from the agent's sandbox."""
    protected: list[str] = []
    """Glob patterns whose changes are discarded before grading, on top of ``PROTECTED``."""
    test_files: dict[str, str] = {}
    """Path -> text, written just before the tests run."""
    test_script: str
    expected: dict[str, str] | None = None
    """Test -> its status in pytest's summary once the task is solved. This is R2E-Gym's rule."""
    swebench: dict[str, Any] | None = None
    """Or the columns of a SWE-bench row, for its own rule."""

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
