"""What all sandboxes share: a private folder, bounded commands, copying and clean-up.

Every command gets a new shell, and its processes end with it. A sandbox's state is therefore its files.
"""

import os
import shlex
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

from verl_ext.config import SweConfig
from verl_ext.tasks.swe.failures import SandboxError
from verl_ext.tasks.swe.sandbox.limits import Watch, run_limited
from verl_ext.tasks.swe.sandbox.node import GB, Claim
from verl_ext.tasks.swe.sandbox.scratch import Scratch
from verl_ext.tasks.swe.task import WORKDIR, SweTask

Self = TypeVar("Self", bound="Sandbox")
_STARTED = "verl-ext: started\n"


@dataclass(frozen=True)
class Result:
    output: str
    status: int
    killed: str | None = None
    """The limit that ended the command, as in "after 90 seconds"."""
    truncated: bool = False


class Sandbox(ABC):
    """Its methods block. ``close`` never raises."""

    program: ClassVar[str]
    host_variables: ClassVar[tuple[str, ...]] = ("PATH",)
    """What ``program`` itself may see. Commands see none of it."""
    workdir = WORKDIR
    home = "/root"
    tmp = "/tmp"
    is_layer = False
    """Whether ``files`` holds only what differs from the sandbox below, in the form of an overlay."""
    _if_orphaned = ""
    """Shell code that ends a command where killing ``program`` does not."""

    def __init__(self, task: SweTask, config: SweConfig) -> None:
        if shutil.which(self.program) is None:
            package = type(self).__name__.lower()
            raise SandboxError(
                f"{self.program} is not on PATH. Install {package} on every node, or set ext.swe.backend."
            )
        self.task, self.config = task, config
        self.on_close = ExitStack()
        with self.starting():
            self._claim = Claim(config.max_node_share)
            self.on_close.callback(self._claim.close)
            scratch = Scratch()
        self.on_close.callback(scratch.close)
        self.folder, self.files = scratch.path, scratch.path / "files"
        self.bytes_used = 0
        self._bytes_at_start: int | None = None

    @contextmanager
    def starting(self) -> Iterator[None]:
        """If the block fails, the sandbox is closed."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError | subprocess.SubprocessError):
                said = getattr(error, "stderr", None) or error
                raise SandboxError(f"{self.program} could not start a sandbox: {said}") from error
            raise

    @abstractmethod
    def create(self) -> None:
        """Start from the task's image, or from its repo if it has none."""

    def above(self: Self) -> Self:
        """A new sandbox with the files of this one, which must from now on stay as it is, and outlive the new one."""
        return self.copy()

    def copy(self: Self) -> Self:
        other = type(self)(self.task, self.config)
        with other.starting():
            other._copy(self)
        return other

    @abstractmethod
    def _copy(self: Self, source: Self) -> None: ...

    @abstractmethod
    def _entering(self) -> list[str]:
        """The host's command line that runs a program here, up to that program's name."""

    def _limits(self) -> str:
        """Shell code for the limits that the kernel itself can keep."""
        return f"ulimit -c 0 -f {max(int(self.config.max_disk_gb * GB) - self.bytes_used, 0) // 1024}"

    def disk_bytes(self) -> int:
        return 0

    def repository_on_host(self) -> Path:
        return self.files / WORKDIR[1:]

    def run(
        self, script: str, seconds: float, max_bytes: int, stdin: bytes | Path = b"", is_ours: bool = False
    ) -> Result:
        """Run bash code in the repository. It travels in front of its standard input, so its size is no limit.

        Code that ``is_ours`` runs in a sandbox that no agent has touched, and has no limits of its own but on time
        and output. After ``NodeFull`` the files may be in any state.
        """
        workdir, half, watch = shlex.quote(self.workdir), max_bytes // 2, None
        if is_ours:
            script, limits = f"cd {workdir} || exit\n{script}", ":"
        else:
            if self._bytes_at_start is None:
                self._bytes_at_start = 0 if self.is_layer else self.disk_bytes()
            watch, limits = Watch(self.config, self._claim, self._bytes_written, self.bytes_used), self._limits()
        launcher = (
            f"export HOME={shlex.quote(self.home)} LANG=C.UTF-8 PAGER=cat; {{ {limits}; }} 2>/dev/null; "
            f'printf \'{_STARTED}\'; cd {workdir} && IFS= read -r -d "" verl_ext_code && eval "$verl_ext_code"'
        )
        code = os.fsencode(f"{self.task.shell_setup}\n{script}".replace("\0", ""))
        try:
            self._write_input(code + b"\0", stdin)
            with self._claim.command():
                raw, status, killed = self._execute(["bash", "-c", launcher], seconds, half + len(_STARTED), watch)
                written = self._bytes_written()
        except OSError as error:
            raise SandboxError(f"{self.program} could not run a command: {error}") from error
        before, started, output = raw.partition(_STARTED.encode())
        if not started:
            said = before[-1000:].decode(errors="replace").strip() or f"it was killed {killed or 'from outside'}"
            raise SandboxError(f"{self.program} could not run a command: {said}")
        if not is_ours:
            self.bytes_used = written
        if truncated := len(output) > 2 * half:
            output = b"\n[... output cut ...]\n".join([output[:half], output[-half:]])
        text = output.decode(errors="ignore" if truncated else "replace")
        return Result(text.replace("\r\n", "\n").replace("\r", "\n"), status, killed, truncated)

    def _bytes_written(self) -> int:
        self._claim.check_disk(size := self.disk_bytes())
        return size - (self._bytes_at_start or 0)

    def _write_input(self, code: bytes, stdin: bytes | Path) -> None:
        with open(self.folder / "input", "wb") as file:
            file.write(code)
            if isinstance(stdin, bytes):
                file.write(stdin)
            else:
                with open(stdin, "rb") as source:
                    shutil.copyfileobj(source, file)

    def _execute(
        self, program: list[str], seconds: float, half_bytes: int, watch: Watch | None
    ) -> tuple[bytes, int, str | None]:
        variables = {name: os.environ[name] for name in self.host_variables if name in os.environ}
        variables["TMPDIR"] = str(self.folder)
        try:
            command = [*self._entering(), *program]
            return run_limited(command, variables, self.folder / "input", seconds, half_bytes, watch, self._if_orphaned)
        finally:
            (self.folder / "input").unlink()  # it may be large, and the command may have changed its mode
            (self.folder / "input").touch()

    def _on_host(self, *command: str | Path) -> str:
        seconds = self.config.start_timeout
        return subprocess.run(command, check=True, capture_output=True, errors="replace", timeout=seconds).stdout

    def close(self) -> None:
        self.on_close.close()
