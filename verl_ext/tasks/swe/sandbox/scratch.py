"""Private folders in TMPDIR. Each is locked while its owner lives, so that another job can clear it away afterwards."""

import fcntl
import functools
import os
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

PREFIX = "verl-ext-sandbox-"
DOCKER_MARK = "docker"
"""A file of this name says that Docker may hold containers labelled, and images tagged, with the folder's name."""
_UNLOCKED_SECONDS = 24 * 3600


def _lock_name() -> str:
    return f"lock-{socket.gethostname()}"  # on a shared file system, another host's locks may not be visible


class Scratch:
    def __init__(self, kind: str = "") -> None:
        _sweep_once(tempfile.gettempdir())
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX + kind)).resolve()
        self._lock = open(self.path / "new", "w")  # noqa: SIM115 - it is held until close
        with suppress(OSError):  # without locks the file keeps its name, and the folder is judged by its age
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            os.rename(self._lock.name, self.path / _lock_name())

    def close(self) -> None:
        self._lock.close()  # first, because NFS can't remove a folder that holds an open file
        _remove(self.path)


def is_in_use(folder: Path) -> bool:
    """Whether its owner lives. Raises OSError for another host's folder."""
    with open(folder / _lock_name()) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _remove(folder: Path) -> None:
    with suppress(OSError, subprocess.SubprocessError):
        if (folder / DOCKER_MARK).exists():
            _remove_from_docker(folder.name)
    # These programs manage folders that are nested too deep for Python, and a command may take our permissions away.
    with suppress(OSError):
        if _quietly("rm", "-rf", folder):
            _quietly("chmod", "-R", "u+rwX", folder)
            _quietly("rm", "-rf", folder)


def _quietly(*command: str | Path) -> int:
    return subprocess.run(command, capture_output=True, env={"PATH": os.defpath}).returncode


def _remove_from_docker(name: str) -> None:
    def docker(*arguments: str) -> list[str]:
        return subprocess.run(["docker", *arguments], capture_output=True, text=True, timeout=300).stdout.split()

    # By label, because a start that timed out leaves a container whose id we never saw.
    if containers := docker("ps", "-aq", "--filter", f"label=verl-ext={name}"):
        docker("rm", "--force", *containers)
    docker("rmi", f"verl-ext-copy:{name}")


def sweep(parent: str) -> None:
    """Remove the folders of this user's dead processes."""
    for folder in Path(parent).glob(f"{PREFIX}*"):
        with suppress(OSError):  # it is locked, or another process has just removed it
            if folder.is_symlink() or folder.stat().st_uid != os.getuid():
                continue
            if (folder / _lock_name()).exists():
                with open(folder / _lock_name(), "r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(folder)
            elif not any(folder.glob("lock-*")) and _idle_seconds(folder) > _UNLOCKED_SECONDS:  # of earlier releases
                _remove(folder)


def _idle_seconds(folder: Path) -> float:
    return time.time() - max(each.lstat().st_mtime for each in (folder, *folder.iterdir()))


_sweep_once = functools.cache(sweep)
