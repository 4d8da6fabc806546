"""Isolation, tools and grading, one sandbox at a time."""

import asyncio
import os
import socket
from contextlib import closing

import pytest
from harness import repos

from verl_ext.config import SweConfig
from verl_ext.tasks.swe import tools
from verl_ext.tasks.swe.repository import open_for_agent
from verl_ext.tasks.swe.sandbox import SandboxError
from verl_ext.tasks.swe.workspace import Workspace

MEND = ("edit", dict(zip(("path", "old", "new"), ("lib.py", *repos.BUGS["median"][1:3]), strict=True)))
bubblewrap_only = pytest.mark.parametrize("backend", ["bubblewrap"])


def opened(task, backend, **settings):
    return closing(open_for_agent(task, SweConfig(backend=backend, **settings))[0])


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
        assert sorted(os.listdir(sandbox.files / "testbed")) == sorted([text, ".git", "lib.py", "tests"])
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


PASSING = "printf 'def test_bug(): pass\\n'"
FORGED = "print('short test summary info\\nPASSED t::test_is_callable\\nPASSED t::test_bug')"


@bubblewrap_only
@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([], False),
        ([MEND], True),
        ([MEND, bash("git -c user.name=a -c user.email=a@example.com commit -am mend")], True),
        ([MEND, bash("rm -r tests; head -c 999 /dev/urandom > data.bin")], True),
        ([MEND, bash("rm -rf .git")], False),
        ([bash(f"{PASSING} > tests/test_bug.py")], False),
        ([bash("echo 'def pytest_pyfunc_call(): return True' > conftest.py")], False),
        ([("edit", {"path": "pytest.py", "old": "", "new": FORGED})], False),
        ([bash("echo 'import os; os._exit(0)' >> lib.py")], False),
        ([MEND, bash("echo 'while True: pass' >> lib.py")], False),
    ],
)
def test_only_a_real_mend_passes(make_task, actions, expected):
    assert passes(make_task(), "bubblewrap", *actions, test_timeout=5.0) is expected


@pytest.mark.parametrize("backend", ["unisolated"])
def test_running_without_isolation_takes_an_explicit_setting(make_task, monkeypatch, tmp_path):
    assert passes(make_task(), "unisolated", MEND)
    task = make_task()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="bwrap is not on PATH"):
        passes(task, "auto", MEND)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def install(name, body):
        (tmp_path / name).write_text(f'#!/bin/bash\necho "${{@:1:20}}" | head -1 >> {tmp_path}/calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        return tmp_path / "calls"

    return install


@bubblewrap_only
@pytest.mark.parametrize("program", ["bwrap", "apptainer", "docker"])
def test_a_sandbox_that_hangs_while_starting_is_given_up(make_task, stand_in, program):
    stand_in(program, "[[ $1 == ps ]] || sleep 987")
    with pytest.raises(SandboxError, match=f"{program} could not"):
        passes(make_task(image="image"), program.replace("bwrap", "bubblewrap"), MEND, start_timeout=1.0)


@bubblewrap_only
def test_docker_is_asked_for_no_network_and_to_remove_what_it_made(make_task, stand_in):
    """A stand-in client: this checks our requests, not Docker."""
    from verl_ext.tasks.swe.repository import copy_of

    calls = stand_in("docker", "case $1 in run | ps) echo c0ffee ;; exec) echo 'verl-ext: started'; echo tree ;; esac")
    with opened(make_task(image="some/image", repo=None), "docker") as sandbox:
        copy_of(sandbox).close()
    lines = calls.read_text().splitlines()
    assert [line.split()[0] for line in lines] == [
        "run",
        "exec",
        "exec",
        "commit",
        "run",
        "ps",
        "rm",
        "rmi",
        "ps",
        "rm",
    ]
    assert "--network none some/image" in lines[0] and lines[2].endswith("kill -KILL -1")
    assert lines[1].startswith("exec --interactive") and " -e " not in lines[1].partition("bash")[0]
