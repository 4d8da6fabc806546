"""Sets a task's repository up in a sandbox, and reads the agent's changes back. These calls block."""

import base64
import binascii
import io
import shlex
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from verl_ext.config import SweConfig
from verl_ext.tasks.swe.backends import new_sandbox
from verl_ext.tasks.swe.sandbox import WORKDIR, Sandbox, SandboxError
from verl_ext.tasks.swe.task import SweTask

MAX_PATCH_BYTES = 16 << 20
GIT = "git -c safe.directory='*' -c core.autocrlf=false"
_UNPACK = "tar --extract --no-same-owner --file -"
# With an index of its own, so that `git status` shows the agent nothing of this.
_WRITE_TREE = (
    'index=$(mktemp -u) && trap \'rm -f "$index"\' EXIT && { cp -p .git/index "$index" 2>/dev/null; true; } && '
    f"export GIT_INDEX_FILE=$index && {GIT} add --all 2>/dev/null && tree=$({GIT} write-tree)"
)


@contextmanager
def _closed_on_error(sandbox: Sandbox) -> Iterator[Sandbox]:
    try:
        yield sandbox
    except BaseException:
        sandbox.close()
        raise


def _must(sandbox: Sandbox, what: str, script: str, stdin: bytes = b"") -> str:
    result = sandbox.run(script, sandbox.config.start_timeout, 4000, stdin)
    if result.status:
        raise SandboxError(f"Could not {what}: {result.output or 'it timed out'}")
    return result.output


def open_repository(task: SweTask, config: SweConfig) -> Sandbox:
    """A new sandbox that holds the task's repository."""
    with _closed_on_error(new_sandbox(task, config)) as sandbox:
        sandbox.start()
        if task.repo:
            buffer = io.BytesIO()
            try:
                with tarfile.open(fileobj=buffer, mode="w") as archive:
                    archive.add(task.repo, arcname=".")
            except OSError as error:
                raise SandboxError(f"Could not read the task's repo: {error}") from error
            _must(sandbox, "copy the repository", _UNPACK, buffer.getvalue())
    return sandbox


def open_for_agent(task: SweTask, config: SweConfig) -> tuple[Sandbox, str]:
    """A sandbox without the hidden paths, and the id of the git tree that the agent starts from."""
    with _closed_on_error(open_repository(task, config)) as sandbox:
        steps = [f"rm -rf -- {shlex.join(task.hidden)}", f"{{ [ -e .git ] || {GIT} init --quiet; }}", _WRITE_TREE]
        script = " && ".join([*steps, 'echo "$tree"'])
        return sandbox, _must(sandbox, f"record the state of {WORKDIR} with git", script).split()[-1]


def copy_of(source: Sandbox) -> Sandbox:
    with _closed_on_error(new_sandbox(source.task, source.config)) as sandbox:
        sandbox.start(copy_of=source)
    return sandbox


def write_files(sandbox: Sandbox, files: Mapping[str, str]) -> bool:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, text in files.items():
            entry, content = tarfile.TarInfo(name), text.encode()
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return not sandbox.run(_UNPACK, sandbox.config.start_timeout, 4000, buffer.getvalue()).status


def read_bytes(sandbox: Sandbox, script: str, max_bytes: int) -> bytes | None:
    """Exactly what ``script`` prints, or None if it fails or prints too much."""
    framed = f"set -o pipefail; printf '\\n<'; {{ {script}; }} 2>/dev/null | base64 -w0 && printf '>'"
    result = sandbox.run(framed, sandbox.config.command_timeout, max_bytes * 4 // 3)
    if result.status or result.truncated:
        return None
    try:
        return base64.b64decode(result.output.rpartition("\n<")[2].partition(">")[0], validate=True)
    except (binascii.Error, ValueError):
        return None


def read_patch(sandbox: Sandbox, base_tree: str) -> bytes | None:
    """The agent's changes, committed or not. None if it has wrecked the repository."""
    diff = f'{GIT} diff-tree -p --binary --no-renames {shlex.quote(base_tree)} "$tree"'
    return read_bytes(sandbox, f"{_WRITE_TREE} && {diff}", MAX_PATCH_BYTES)
