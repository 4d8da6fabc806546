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
from typing import TypeVar

import psutil

from verl_ext.config import SweConfig
from verl_ext.tasks.swe.failures import NodeFull, SandboxError, say_once
from verl_ext.tasks.swe.sandbox import cgroup
from verl_ext.tasks.swe.sandbox.node import GB, Claim

T = TypeVar("T")
interrupted = threading.Event()
"""Set it to end every running command, as after Ctrl-C."""
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 10
_RETRIES = 2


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
    """The limits of one command, and the node's. ``disk_bytes`` measures the sandbox, and may be slow."""

    def __init__(self, config: SweConfig, claim: Claim, disk_bytes: Callable[[], int], bytes_before: int) -> None:
        self._config, self._claim, self._disk_bytes = config, claim, disk_bytes
        self._most_bytes = max(config.max_disk_gb * GB, bytes_before)  # a full sandbox can still be tidied
        self._disk_due = time.monotonic() + 1
        self._is_exact = False

    def excess(self, pids: Sequence[int]) -> str | None:
        """Which of its own limits the command exceeds. For the node's it raises ``NodeFull``."""
        config, most_memory = self._config, self._config.max_memory_gb * GB
        if len(pids) > config.max_processes:
            return f"for running more than {config.max_processes} processes"
        memory = _memory(pids, self._is_exact)
        if (is_crowded := self._claim.is_crowded_with(memory)) and self._is_exact and memory <= most_memory:
            self._claim.check_memory()  # not at first sight, so that all commands have been measured exactly
        if (is_crowded or memory > most_memory) and not self._is_exact:
            self._is_exact, memory = True, _memory(pids, is_exact=True)
            self._claim.is_crowded_with(memory)
        if memory > most_memory:
            return f"for using more than {config.max_memory_gb:g} GB of memory"
        if (start := time.monotonic()) >= self._disk_due:
            if self._disk_bytes() > self._most_bytes:
                return f"for writing more than {config.max_disk_gb:g} GB"
            self._disk_due = time.monotonic() + max(1, 10 * (time.monotonic() - start))
        return None


def with_room(attempt: Callable[[], T], config: SweConfig) -> T:
    """Repeat what is stopped for the node's sake. Each attempt must start from nothing, and close what it opened."""
    for _ in range(_RETRIES):
        try:
            return attempt()
        except NodeFull as full:
            if not full.has_room:
                raise
            say_once(f"A command was stopped, and is run again in a new sandbox. {full}")
            deadline = time.monotonic() + config.command_timeout
            while not (full.has_room() or time.monotonic() > deadline or interrupted.wait(_POLL_SECONDS)):
                pass
    return attempt()


def run_limited(
    command: Sequence[str],
    variables: Mapping[str, str],
    stdin: Path,
    seconds: float,
    half_bytes: int,
    watch: Watch | None = None,
    if_orphaned: str = "",
) -> tuple[bytes, int, str | None]:
    """Both ends of the output, the exit status, and why the command was killed, if it was.

    If this process dies, the command is killed, and the shell code ``if_orphaned`` is run.
    """
    start, oom_kills, (reading, writing) = time.monotonic(), cgroup.oom_kills(), os.pipe()
    limits = [str(seconds), str(half_bytes), str(reading), if_orphaned]
    with open(reading), open(writing, "w"), open(stdin, "rb") as file:
        process = subprocess.Popen(
            ["bash", str(Path(__file__).with_name("limit.sh")), *limits, *command],
            stdin=file,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=variables,
            start_new_session=True,
            pass_fds=[reading],
        )
        output, killed = _wait(process, start + seconds, watch)
    if interrupted.is_set():
        raise SandboxError("It was interrupted.")
    if isinstance(killed, NodeFull):
        raise killed
    if not killed and cgroup.oom_kills() > oom_kills:  # it takes sandboxes first, and does not say which
        raise NodeFull(
            "The job ran out of memory, and the kernel killed a process. Lower ext.swe.max_node_share.", lambda: True
        )
    if not killed and process.returncode and time.monotonic() - start >= seconds:
        killed = f"after {seconds:g} seconds"
    return output, process.returncode, killed


def _wait(process: subprocess.Popen, deadline: float, watch: Watch | None) -> tuple[bytes, str | NodeFull | None]:
    killed: str | NodeFull | None = None
    while True:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=_POLL_SECONDS)[0], killed
        pids = _processes.below(process.pid)
        if interrupted.is_set():
            killed = "by an interrupt"
        elif watch and not killed:
            try:
                killed = watch.excess(pids)
            except NodeFull as full:
                killed = full
        if killed:
            _kill_groups(pids, but=process.pid)
        if time.monotonic() > deadline + _GRACE_SECONDS:  # something that escaped holds the output open
            _kill_groups([process.pid])


def _kill_groups(pids: Sequence[int], but: int | None = None) -> None:
    for pid in pids:
        with suppress(OSError):
            if (group := os.getpgid(pid)) not in (but, os.getpgrp()):
                os.killpg(group, signal.SIGKILL)
