"""Runs stock ``main_ppo`` as a child process."""

import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO

MAIN_PPO = [sys.executable, "-m", "verl.trainer.main_ppo"]


@contextmanager
def start_on_cpu(
    arguments: Sequence[str], variables: Mapping[str, str] | None = None, log: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a CPU run, and end it if it is still going when the block is left."""
    from verl_ext.cpu.launch import cpu_arguments, cpu_environment

    with ExitStack() as stack:
        environment = {**stack.enter_context(cpu_environment(arguments)), **(variables or {})}
        process = subprocess.Popen([*MAIN_PPO, *cpu_arguments(arguments)], env=environment, stdout=log, stderr=log)
        stack.callback(_stop, process)
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: process.terminate()))
        yield process


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # Ray shuts down its own processes on this signal
    try:
        process.wait(timeout=30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
