"""Runs stock ``main_ppo`` as a child process."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from verl_ext.errors import ExtError

MAIN_PPO = [sys.executable, "-m", "verl.trainer.main_ppo"]


@contextmanager
def start(
    arguments: Sequence[str], cpu: bool, variables: Mapping[str, str] | None = None, log: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a run, and end it if it is still going when the block is left."""
    with ExitStack() as stack:
        environment = dict(os.environ)
        if cpu:
            from verl_ext.cpu.launch import cpu_arguments, cpu_environment

            environment, arguments = stack.enter_context(cpu_environment(arguments)), cpu_arguments(arguments)
        environment.update(variables or {})
        process = subprocess.Popen([*MAIN_PPO, *arguments], env=environment, stdout=log, stderr=log)
        stack.callback(_stop, process)
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: process.terminate()))
        yield process


def stopped_early(status: int, log: Path) -> ExtError:
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
    return ExtError(f"verl stopped early, with status {status}. The end of {log}:\n{tail}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # Ray shuts down its own processes on this signal
    try:
        process.wait(timeout=30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
