"""One live job in a folder. The first job is a process of its own, which gives another host's name."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest

from verl_ext.errors import ExtError
from verl_ext.plugin.checkpoint import folder_lock
from verl_ext.plugin.checkpoint.folder_lock import LOCK, FolderLock

HOLDER = """
import pathlib, socket, sys
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
from verl_ext.plugin.checkpoint import folder_lock
folder_lock.LEASE_SECONDS, folder_lock.RENEWAL_SECONDS = 2.0, 0.3
lock = folder_lock.FolderLock(pathlib.Path(sys.argv[1]))
lock.take()
print("held", flush=True)
sys.stdin.readline()
try:
    lock.confirm()
finally:
    lock.release()
"""


@pytest.fixture
def first(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_lock, "LEASE_SECONDS", 2.0)
    monkeypatch.setattr(folder_lock, "RENEWAL_SECONDS", 0.3)
    started = []

    def start(host="node-7"):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path, host], text=True, **pipes))
        assert started[-1].stdout.readline() == "held\n"
        return started[-1]

    yield start
    for each in started:
        with each:
            each.kill()


def test_a_second_job_is_refused_until_the_first_ends(first, tmp_path):
    holder, second = first(), FolderLock(tmp_path)
    for attempt in (second.refuse_if_renewed, second.take):
        with pytest.raises(ExtError, match=rf"in use by a live job \(process {holder.pid} on node-7"):
            attempt()
    holder.communicate("\n")
    assert holder.returncode == 0 and not list(tmp_path.iterdir())
    second.take()


@pytest.mark.parametrize("host", ["", "node-7"])
def test_a_killed_job_does_not_block_the_next(first, tmp_path, host):
    holder, second = first(host), FolderLock(tmp_path)
    holder.kill()
    holder.wait()
    assert (tmp_path / LOCK).exists()
    second.refuse_if_renewed()
    second.take()
    second.confirm()


def test_a_job_that_was_taken_for_dead_stops_when_it_wakes(first, tmp_path):
    holder, second = first(), FolderLock(tmp_path)
    holder.send_signal(signal.SIGSTOP)
    second.take()
    holder.send_signal(signal.SIGCONT)
    assert "taken by another job" in holder.communicate("\n")[1]
    second.confirm()


def test_renewal_begins_again_after_the_file_system_has_failed_for_a_while(first, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.EIO, "the server is away")

    lock = FolderLock(tmp_path)
    lock.take()
    with monkeypatch.context() as outage:
        outage.setattr(os, "utime", fail)
        for _ in range(600):
            if lock._lease.compromise:
                break
            time.sleep(0.05)
    assert lock._lease.compromise
    lock.confirm()
    with pytest.raises(ExtError, match="in use"):
        FolderLock(tmp_path).refuse_if_renewed()


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ExtError, match=r"Can't write to trainer\.default_local_dir"):
        FolderLock(tmp_path / "file" / "run").take()
