"""Runs a sandbox's program, and watches its memory, processes and disk from outside.

A job under Slurm can seldom make control groups, so these limits are polled, and a command may overshoot them briefly.
"""

import os
import signal
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from verl_ext.config import SweConfig
from verl_ext.tasks.swe.errors import SandboxError

GB = 1 << 30
interrupted = threading.Event()
"""Set it to end every running command, as after Ctrl-C."""
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 10


class _ProcessTable:
    """One table for all commands, which reads only the processes that are new. A node has thousands."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}
        self._read_at = 0.0

    def below(self, root: int) -> list[int]:
        with self._lock:
            if time.monotonic() - self._read_at > _POLL_SECONDS / 2:
                self._read()
            found = list(self._children.get(root, ()))
            for pid in found:
                found += self._children.get(pid, ())
            return found

    def _read(self) -> None:
        is_recent = time.monotonic() - self._read_at < 20 * _POLL_SECONDS  # or an id may have been used again
        known, pids = self._parents if is_recent else {}, set(psutil.pids())
        self._parents, self._children = {}, defaultdict(list)
        for pid in pids:
            with suppress(psutil.Error):
                parent = known[pid] if known.get(pid) in pids else psutil.Process(pid).ppid()
                self._parents[pid] = parent
                self._children[parent].append(pid)
        self._read_at = time.monotonic()


_processes = _ProcessTable()


def _memory(pids: Sequence[int], is_exact: bool) -> int:
    """The quick sum counts a page once for each process that shares it."""
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            total += process.memory_full_info().pss if is_exact else process.memory_info().rss
    return total


class Watch:
    """The limits of one command. ``disk_bytes`` measures the sandbox, and may be slow."""

    def __init__(self, config: SweConfig, disk_bytes: Callable[[], int], bytes_before: int) -> None:
        self._config, self._disk_bytes = config, disk_bytes
        self._most_bytes = max(config.max_disk_gb * GB, bytes_before)  # a full sandbox can still be tidied
        self._disk_due = time.monotonic() + 1

    def excess(self, pids: Sequence[int]) -> str | None:
        config = self._config
        if len(pids) > config.max_processes:
            return f"for running more than {config.max_processes} processes"
        if all(_memory(pids, is_exact) > config.max_memory_gb * GB for is_exact in (False, True)):
            return f"for using more than {config.max_memory_gb:g} GB of memory"
        if (start := time.monotonic()) >= self._disk_due:
            if self._disk_bytes() > self._most_bytes:
                return f"for writing more than {config.max_disk_gb:g} GB"
            self._disk_due = time.monotonic() + max(1, 10 * (time.monotonic() - start))
        return None


def run_limited(
    command: Sequence[str],
    variables: Mapping[str, str],
    stdin: Path,
    seconds: float,
    half_bytes: int,
    watch: Watch | None = None,
) -> tuple[bytes, int, str | None]:
    """Both ends of the output, the exit status, and why the command was killed, if it was."""
    wrapped = ["bash", str(Path(__file__).with_name("limit.sh")), str(seconds), str(half_bytes), *command]
    start, killed = time.monotonic(), None
    with open(stdin, "rb") as file:
        process = subprocess.Popen(
            wrapped, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=variables, start_new_session=True
        )
    while True:
        with suppress(subprocess.TimeoutExpired):
            output = process.communicate(timeout=_POLL_SECONDS)[0]
            break
        pids = _processes.below(process.pid)
        if interrupted.is_set():
            killed = "by an interrupt"
        elif watch and not killed:
            killed = watch.excess(pids)
        if killed:
            _kill_groups(pids, but=process.pid)
        if time.monotonic() - start > seconds + _GRACE_SECONDS:  # something that escaped holds the output open
            _kill_groups([process.pid])
    if interrupted.is_set():
        raise SandboxError("It was interrupted.")
    if not killed and process.returncode and time.monotonic() - start >= seconds:
        killed = f"after {seconds:g} seconds"
    return output, process.returncode, killed


def _kill_groups(pids: Sequence[int], but: int | None = None) -> None:
    for pid in pids:
        with suppress(OSError):
            if (group := os.getpgid(pid)) not in (but, os.getpgrp()):
                os.killpg(group, signal.SIGKILL)
