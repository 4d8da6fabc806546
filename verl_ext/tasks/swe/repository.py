"""A task's starting state, which is set up once for all of its episodes in this process. These calls block."""

import base64
import os
import re
import shlex
import subprocess
import tarfile
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from verl_ext.config import SweConfig
from verl_ext.tasks.swe.failures import NodeFull, SandboxError, TaskError
from verl_ext.tasks.swe.sandbox.backends import Apptainer, Bubblewrap, Unisolated, new_sandbox
from verl_ext.tasks.swe.sandbox.base import Sandbox
from verl_ext.tasks.swe.sandbox.scratch import Scratch
from verl_ext.tasks.swe.task import WORKDIR, SweTask

T = TypeVar("T")
UNPACK = "tar --extract --no-same-owner --file -"
_HISTORY = Path(__file__).with_name("history.sh").read_text()
_HOSTS = "{ [ ! -L /etc/hosts ] || rm /etc/hosts; } && printf '\\n127.0.0.1 localhost sandbox\\n' >> /etc/hosts"
_LIST = "find . -mindepth 1 -name .git -prune -o -printf '%y%P\\0'"


@dataclass(frozen=True)
class Stages:
    """Sandboxes in which nothing runs any more. Others are started above them."""

    for_agent: Sandbox
    for_tests: Sandbox
    is_folder: dict[str, bool]
    """For every path of the agent's repository."""


class Base:
    """Shared by all who have called ``of``, until the last of them calls ``close``. Close those above it first."""

    _open: ClassVar[dict[tuple[str, str], "Base"]] = {}
    _registry_lock = threading.Lock()

    def __init__(self, task: SweTask, config: SweConfig, key: tuple[str, str]) -> None:
        self.task, self.config, self._key = task, config, key
        self._users = 0
        self._results: dict[tuple, Any] = {}
        self._locks: dict[tuple, threading.Lock] = {}
        self._sandboxes = ExitStack()

    @classmethod
    def of(cls, task: SweTask, config: SweConfig) -> "Base":
        """This one does not block."""
        key = task.model_dump_json(), config.model_dump_json()
        with cls._registry_lock:
            base = cls._open.setdefault(key, cls(task, config, key))
            base._users += 1
        return base

    def close(self) -> None:
        with self._registry_lock:
            self._users -= 1
            if self._users:
                return
            del self._open[self._key]
        self._sandboxes.close()

    def once(self, function: Callable[..., T], **options: Hashable) -> T:
        """The first call's result, or its error: siblings needn't each wait for the same failure."""
        key = function, *options.items()
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._results:
                try:
                    self._results[key] = function(self, **options)
                except NodeFull:
                    raise  # that may pass
                except SandboxError as error:
                    self._results[key] = error
        if isinstance(result := self._results[key], SandboxError):
            raise result
        return result

    @property
    def stages(self) -> Stages:
        return self.once(Base._set_up)

    def _set_up(self) -> Stages:
        try:
            return self._make_stages()
        except SandboxError:
            self._sandboxes.close()
            raise

    def _make_stages(self) -> Stages:
        task, hidden, for_tests = self.task, self.task.hidden_paths(), None
        sandbox = self._kept(new_sandbox(task, self.config))
        for path in hidden:
            if f"{WORKDIR}/".startswith(f"{path.rstrip('/')}/") or (path[0] == "/" and isinstance(sandbox, Unisolated)):
                raise TaskError(f"The task's hidden path {path} can't be deleted from this kind of sandbox.")
        hosts = _HOSTS if isinstance(sandbox, Apptainer) else ":"
        if task.repo and not isinstance(sandbox, Bubblewrap):
            _send(sandbox, "copy the repository", task.repo_folder(), f"{hosts} && {UNPACK}")
        elif isinstance(sandbox, Apptainer):
            _must(sandbox, "write /etc/hosts", hosts)
        # The code under test could read later commits too, so they stay only for a script that may be asking for one.
        if re.search(r"\bgit\s", task.test_script) and not (task.repo and (task.repo_folder() / ".git").is_file()):
            for_tests, sandbox = sandbox, self._kept(sandbox.above())
        _leave_only_the_past(sandbox)
        if hidden and not for_tests:
            for_tests, sandbox = sandbox, self._kept(sandbox.above())
        script = f"{_HISTORY}\nhide {shlex.join(hidden)} && {_framed(_LIST)}"
        listing = _unframed(_must(sandbox, "delete the hidden paths and list the others", script))
        sandbox.repository_on_host()
        is_folder = {entry[1:]: entry[0] == "d" for entry in os.fsdecode(listing).split("\0") if entry}
        return Stages(sandbox, for_tests or sandbox, is_folder)

    def _kept(self, sandbox: Sandbox) -> Sandbox:
        self._sandboxes.callback(sandbox.close)
        return sandbox


def _leave_only_the_past(sandbox: Sandbox) -> None:
    what, install = "remove later commits", 'install_past "$scratch/out"'
    if not sandbox.task.repo:
        _must(sandbox, what, f'{_HISTORY}\ncollect_past "$scratch/out" && {install}')
        return
    # On the host, because the history of a worktree or of a shared clone lies outside its folder.
    with sandbox.starting(), closing(Scratch()) as scratch:
        in_time = ["timeout", "--signal=KILL", str(sandbox.config.start_timeout)]  # which ends its children too
        subprocess.run(
            [*in_time, "bash", "-c", f'{_HISTORY}\ncollect_past "$1"', "bash", scratch.path / "past" / "out"],
            cwd=sandbox.task.repo_folder(),
            env={"PATH": os.environ.get("PATH", os.defpath), "TMPDIR": str(scratch.path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            check=True,
        )
        _send(sandbox, what, scratch.path / "past", f'{_HISTORY}\n{UNPACK} -C "$scratch" && {install}')


def _send(sandbox: Sandbox, what: str, folder: Path, script: str) -> None:
    with sandbox.starting(), closing(Scratch()) as scratch:
        with tarfile.open(scratch.path / "tar", "w") as archive:
            archive.add(folder, arcname=".")
        _must(sandbox, what, script, scratch.path / "tar")


def _must(sandbox: Sandbox, what: str, script: str, stdin: bytes | Path = b"") -> str:
    result = sandbox.run(script, sandbox.config.start_timeout, 1 << 30, stdin, is_ours=True)
    if result.status:
        said = f"it was killed {result.killed}" if result.killed else result.output.strip()[-2000:]
        raise SandboxError(f"Could not {what}: {said or f'exit status {result.status}'}")
    return result.output


def _framed(script: str) -> str:
    """``shell_setup`` may print too, and the output need not be text."""
    return f"{{ set -o pipefail; printf '\\n<'; {{ {script}; }} 2>/dev/null | base64 -w0 && printf '>'; }}"


def _unframed(output: str) -> bytes:
    return base64.b64decode(output.rpartition("\n<")[2].partition(">")[0], validate=True)


def read_bytes(sandbox: Sandbox, script: str, max_bytes: int) -> bytes | None:
    """Exactly what ``script`` prints, or None if it fails or prints too much."""
    result = sandbox.run(_framed(script), sandbox.config.command_timeout, max_bytes * 4 // 3)
    try:
        return None if result.status or result.truncated else _unframed(result.output)
    except ValueError:
        return None
