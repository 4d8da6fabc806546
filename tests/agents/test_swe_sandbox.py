"""Isolation, tools, limits and layers, one sandbox at a time."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from harness import repos

from verl_ext.config import SweConfig
from verl_ext.tasks.swe import tools
from verl_ext.tasks.swe.failures import SandboxError
from verl_ext.tasks.swe.repository import Base
from verl_ext.tasks.swe.sandbox import scratch
from verl_ext.tasks.swe.sandbox.backends import new_sandbox
from verl_ext.tasks.swe.workspace import Workspace

MEND = ("edit", dict(zip(("path", "old", "new"), ("lib.py", *repos.BUGS["median"][1:3]), strict=True)))
bubblewrap_only = pytest.mark.parametrize("backend", ["bubblewrap"])


@contextmanager
def opened(task, backend, **settings):
    with (
        closing(Base.of(task, SweConfig(backend=backend, **settings))) as base,
        closing(base.stages.for_agent.above()) as sandbox,
    ):
        yield sandbox


def bash(command):
    return "bash", {"command": command}


def passes(task, backend, *actions, **settings):
    async def episode():
        async with Workspace(task, SweConfig(backend=backend, **settings), "group") as workspace:
            for action in actions:
                await workspace.act(*action)
            return await workspace.passes()

    return asyncio.run(episode())


@pytest.mark.parametrize("backend", ["bubblewrap", "apptainer", "unisolated"])
def test_a_sandbox_sees_no_host_file_variable_or_server(backend, make_task, tmp_path, monkeypatch):
    """``unisolated`` is the control: there the same commands do find the file and the server."""
    home = tmp_path / "home"
    home.mkdir()
    (home / "secret").write_text("from-a-file")
    monkeypatch.setenv("HOME", str(home))
    for name in ("SECRET", "APPTAINERENV_SECRET"):
        monkeypatch.setenv(name, "from-a-variable")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]} && echo from-a-server"
        with opened(make_task(), backend) as sandbox:
            seen = tools.call(sandbox, *bash(f"cat {home}/secret ~/secret; env; {connect}"))
        assert "PATH=" in seen and "from-a-variable" not in seen
        assert ("from-a-file" in seen) == ("from-a-server" in seen) == (backend == "unisolated")
        with opened(make_task(), backend, network=True) as sandbox:
            assert "from-a-server" in tools.call(sandbox, *bash(connect))


@bubblewrap_only
def test_a_read_only_folder_can_be_read_and_not_written(make_task, tmp_path):
    (tmp_path / "shown").mkdir()
    (tmp_path / "shown" / "file").write_text("visible")
    with opened(make_task(), "bubblewrap", read_only=[str(tmp_path / "shown")]) as sandbox:
        seen = tools.call(sandbox, *bash(f"cd {tmp_path}/shown; cat file; echo changed > file"))
    assert "visible" in seen and (tmp_path / "shown" / "file").read_text() == "visible"


def test_names_and_text_reach_the_shell_only_as_data(backend, make_task):
    text = "-x '\"; touch injected #`touch injected` $(touch injected) \\n é"
    large = f"{text}\r\n" * 5000  # more than one argument of a program may hold
    task = make_task(hidden=[text], protected=[text])
    task = task.model_copy(update={"test_files": {**task.test_files, text: text}})
    with opened(task, backend) as sandbox:
        assert tools.call(sandbox, "edit", {"path": text, "old": "", "new": large + "end"}).startswith("Wrote")
        assert tools.call(sandbox, "edit", {"path": text, "old": "\nend", "new": text}).startswith("Wrote")
        assert os.listdir(sandbox.files / "testbed") == [text]
        assert (sandbox.files / "testbed" / text).read_bytes().decode() == large[:-1] + text
    assert passes(task.model_copy(update={"test_script": f"test ! -e injected && {task.test_script}"}), backend, MEND)


@bubblewrap_only
def test_the_agent_is_told_what_is_wrong_with_a_call(make_task):
    with opened(make_task(), "bubblewrap") as sandbox:
        assert "occurs 3 times" in tools.call(sandbox, "edit", {"path": "lib.py", "old": "ordered", "new": ""})
        assert "can't read" in tools.call(sandbox, "edit", {"path": "missing", "old": "a", "new": ""})
        assert "can't write" in tools.call(sandbox, "edit", {"path": "tests", "old": "", "new": ""})
        assert "takes these strings: command" in tools.call(sandbox, "bash", {"command": 3})
        assert "syntax error" in tools.call(sandbox, *bash("if then"))
        assert tools.call(sandbox, *bash("cat; git status --short")) == "\n[exit status 0]"


@pytest.mark.parametrize("backend", ["unisolated"])
def test_running_without_isolation_takes_an_explicit_setting(make_task, monkeypatch, tmp_path):
    assert passes(make_task(), "unisolated", MEND)
    task = make_task()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="bwrap is not on PATH"):
        passes(task, "auto", MEND)


@bubblewrap_only
@pytest.mark.parametrize("program", ["bwrap", "apptainer", "docker"])
def test_a_sandbox_that_hangs_while_starting_is_given_up(make_task, stand_in, program, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stand_in(program, "[[ $1 == ps || $1 == rmi ]] || exec sleep 987")
    with pytest.raises(SandboxError, match=f"{program} could not"):
        passes(make_task(image="image"), program.replace("bwrap", "bubblewrap"), MEND, start_timeout=1.0)


@bubblewrap_only
def test_docker_is_asked_for_no_network_and_to_remove_what_it_made(make_task, stand_in):
    """A stand-in client: this checks our requests, not Docker."""
    calls = stand_in("docker", "case $1 in run | ps) echo c0ffee ;; exec) echo 'verl-ext: started' ;; esac")
    with closing(new_sandbox(make_task(image="some/image", repo=None), SweConfig(backend="docker"))) as sandbox:
        sandbox.run("true", 10, 200)
        sandbox.above().close()
        sandbox.repository_on_host()
    lines = calls.read_text().splitlines()
    assert " ".join(line.split()[0] for line in lines) == "run exec exec commit run ps rm rmi cp ps rm rmi"
    assert "--network none some/image" in lines[0] and f"--memory {16 << 30}" in lines[0]
    assert lines[1].startswith("exec --interactive c0ffee bash") and lines[2].endswith("kill -KILL -1")


def test_a_command_over_a_limit_is_killed_and_the_sandbox_goes_on(backend, make_task):
    def said(command):
        return tools.call(sandbox, *bash(command))

    with opened(make_task(), backend, max_memory_gb=0.1, max_processes=32, max_disk_gb=0.01) as sandbox:
        assert "0.1 GB of memory]" in said("python3 -c 'import time; kept = b\"x\" * 200_000_000; time.sleep(60)'")
        assert "more than 32 processes]" in said("for _ in {1..40}; do sleep 987 & done; wait")
        assert "disk is full" in said("head -c 20000000 /dev/zero > /tmp/one")
        assert (sandbox.files / "tmp" / "one").stat().st_size < 11_000_000
        assert said("rm /tmp/one") == "\n[exit status 0]"
        assert "writing more than 0.01 GB" in said("for n in 1 2 3; do head -c 5000000 /dev/zero > $n; done; sleep 987")
        assert said("rm 1 2 3") == said("echo > small") == "\n[exit status 0]"


def test_a_layer_holds_only_the_changes_and_its_copy_keeps_the_deletions(backend, make_task):
    task = make_task()
    with opened(task, backend) as sandbox:
        tools.call(sandbox, *bash("rm -r tests lib.py && mkdir tests && echo > tests/new"))
        assert sandbox.is_layer and sandbox.disk_bytes() < 100_000
        with closing(sandbox.copy()) as copy:
            assert tools.call(copy, *bash("find * -type f")) == "tests/new\n\n[exit status 0]"
    assert repos.shell(task.repo, "git status --short") == ""


@pytest.mark.parametrize("backend", ["bubblewrap", pytest.param("apptainer", marks=pytest.mark.slow)])
def test_where_overlays_are_forbidden_sandboxes_are_copies_and_that_is_said_once(backend, make_task, stand_in, caplog):
    stand_in("unshare", "echo Operation not permitted >&2; exit 1")
    assert passes(make_task(), backend, MEND, bash("rm -r tests .git"))
    assert not passes(make_task(), backend, bash("touch lib.py"))
    assert caplog.text.count("each sandbox is a whole copy, which is slow (Operation not permitted)") == 1


@bubblewrap_only
def test_the_agents_sandbox_is_closed_before_the_tests_start(make_task, monkeypatch):
    sandboxes, stock = [], tools.call
    monkeypatch.setattr(tools, "call", lambda sandbox, *call: sandboxes.append(sandbox) or stock(sandbox, *call))
    monkeypatch.setattr("verl_ext.tasks.swe.workspace.grade", lambda *_: not sandboxes[0].folder.exists())
    assert passes(make_task(), "bubblewrap", MEND)


@pytest.mark.parametrize("backend", ["apptainer"])
def test_an_agent_that_deletes_its_shell_is_graded_all_the_same(make_task):
    assert passes(make_task(), "apptainer", MEND, bash("rm -r /usr/bin"), bash("ls")) is True


@pytest.mark.parametrize("backend", ["apptainer"])
def test_apptainer_starts_inside_a_container_from_a_mounted_folder(make_task):
    code = "import sys; from verl_ext.config import SweConfig; from verl_ext.tasks.swe import repository, task; "
    code += "base = repository.Base.of(task.read_task(sys.argv[1]), SweConfig()); "
    code += "base.stages.for_agent.above().close(); base.close()"
    prefix = Path(shutil.which("apptainer")).resolve().parents[1]
    inside = ["unshare", "-Urm", "sh", "-c", 'mount --rbind "$0" "$0" && "$@"', prefix]
    subprocess.run([*inside, sys.executable, "-c", code, make_task().model_dump_json()], check=True)


def test_a_killed_jobs_folders_are_cleared_and_a_running_jobs_are_not():
    parent = tempfile.gettempdir()
    code = "from verl_ext.tasks.swe.sandbox.scratch import Scratch; s = Scratch(); print(s.path, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "TMPDIR": parent}, **pipes) as job:
        folder = Path(job.stdout.readline().strip())
        scratch.sweep(parent)
        assert folder.exists()
        job.kill()
    released = Path(parent, f"{scratch.PREFIX}of-the-last-release")
    released.mkdir()
    scratch.sweep(parent)
    assert not folder.exists() and released.exists()
    os.utime(released, (0, 0))
    scratch.sweep(parent)
    assert not released.exists()
