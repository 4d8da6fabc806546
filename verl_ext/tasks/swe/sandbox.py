"""What all sandboxes share: a private folder, bounded commands, copying and clean-up.

Every command gets a new shell, and its processes end with it. A sandbox's state is therefore its files.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from verl_ext.config import SweConfig
from verl_ext.tasks.swe.task import SweTask

WORKDIR = "/testbed"
_STARTED = "verl-ext: started\n"
_GRACE_SECONDS = 10


class SandboxError(RuntimeError):
    """The infrastructure failed. It says nothing about the task, so the episode must not be graded."""


@dataclass(frozen=True)
class Result:
    output: str
    status: int
    timed_out: bool = False
    truncated: bool = False


class Sandbox(ABC):
    """Its methods block. ``start`` may raise; ``close`` is then still due, and never raises."""

    program: ClassVar[str]
    host_variables: ClassVar[tuple[str, ...]] = ("PATH",)
    """What ``program`` itself may see. Commands see none of it."""
    keep_stdin: ClassVar[bool] = False
    workdir = WORKDIR
    home = "/root"

    def __init__(self, task: SweTask, config: SweConfig) -> None:
        self.task, self.config = task, config
        self.folder = Path(tempfile.mkdtemp(prefix="verl-ext-sandbox-"))
        self.files = self.folder / "files"
        self.executable = str(self.folder / "limit")
        self._environment: Any = None

    def start(self, copy_of: "Sandbox | None" = None) -> None:
        if shutil.which(self.program) is None:
            raise SandboxError(f"{self.program} is not on PATH. Install it on every node, or set ext.swe.backend.")
        try:
            Path(self.executable).symlink_to(Path(__file__).with_name("limit.sh"))
            self._set_limits(self.config.start_timeout)
            if copy_of is None:
                self._create()
            else:
                self._copy(copy_of)
            self._environment = self._open()
        except (OSError, subprocess.SubprocessError) as error:
            said = getattr(error, "stdout", None) or getattr(error, "stderr", None) or error
            raise SandboxError(f"{self.program} could not start a sandbox: {said}") from error

    @abstractmethod
    def _create(self) -> None:
        """Make the files of a new sandbox."""

    def _copy(self, source: "Sandbox") -> None:
        self._on_host("cp", "--archive", "--reflink=auto", source.files, self.files)

    @abstractmethod
    def _open(self) -> Any:
        """The mini-swe-agent environment that runs commands here, through ``executable``."""

    def _on_host(self, *command: str | Path) -> None:
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=self.config.start_timeout)

    def run(self, script: str, seconds: float, max_bytes: int, stdin: bytes = b"") -> Result:
        """Run bash code in the repository. It travels in front of its standard input, so its size is no limit."""
        code = f"{self.task.shell_setup}\n{script}".replace("\0", "").encode(errors="replace")
        half = max_bytes // 2
        self._set_limits(seconds, half + len(_STARTED), code + b"\0" + stdin)
        launcher = (
            f"export HOME={shlex.quote(self.home)} LANG=C.UTF-8 PAGER=cat; printf '{_STARTED}'; "
            f'cd {shlex.quote(self.workdir)} && IFS= read -r -d "" verl_ext_code && eval "$verl_ext_code"'
        )
        start = time.monotonic()
        reply = self._execute(launcher, seconds + _GRACE_SECONDS)
        timed_out = reply["returncode"] != 0 and time.monotonic() - start >= seconds
        _, started, output = reply["output"].partition(_STARTED)
        if not started:
            said = f"{reply['output'][-1000:]} {reply['exception_info']}".strip() or "it timed out"
            raise SandboxError(f"{self.program} could not run a command: {said}")
        encoded = output.encode()
        if truncated := len(encoded) > 2 * half:
            output = b"\n[... output cut ...]\n".join([encoded[:half], encoded[-half:]]).decode(errors="ignore")
        return Result(output, reply["returncode"], timed_out, truncated)

    def _execute(self, command: str, seconds: float) -> dict[str, Any]:
        return self._environment.execute({"command": command}, timeout=seconds)

    def _set_limits(self, seconds: float, half_bytes: int = 2000, stdin: bytes = b"") -> None:
        variables = [f"{name}={os.environ[name]}" for name in self.host_variables if name in os.environ]
        (self.folder / "limits").write_text(
            f"program={shlex.quote(self.program)} seconds={seconds} bytes={half_bytes}\n"
            f"keep_stdin={int(self.keep_stdin)} variables=({shlex.join([*variables, f'TMPDIR={self.folder}'])})\n"
        )
        (self.folder / "input").write_bytes(stdin)

    def close(self) -> None:
        with suppress(RecursionError):
            shutil.rmtree(self.folder, ignore_errors=True)
        if self.folder.exists():  # a command took our permissions away, or nested folders too deep for Python
            subprocess.run(["chmod", "-R", "u+rwX", self.folder], capture_output=True)
            subprocess.run(["rm", "-rf", self.folder], capture_output=True)
