import contextlib
import json
import os
import shutil
import subprocess

import psutil
import pytest
from harness import images, repos

from verl_ext.cli import main


@pytest.fixture(scope="session")
def apptainer_image(tmp_path_factory):
    if shutil.which("apptainer") is None:
        pytest.skip("needs Apptainer, which scripts/dev_setup.sh installs if it finds micromamba or conda")
    root = tmp_path_factory.mktemp("image")
    images.make_root(root)
    trial = subprocess.run(["apptainer", "exec", "--userns", root, "true"], capture_output=True, text=True)
    assert not trial.returncode, f"apptainer does not start here: {trial.stderr}"
    return str(root)


@pytest.fixture(params=["bubblewrap", "apptainer"])
def backend(request):
    return request.param


@pytest.fixture
def make_task(backend, request, tmp_path_factory):
    image = request.getfixturevalue("apptainer_image") if backend == "apptainer" else None
    return lambda name="median", **fields: repos.make_task(
        tmp_path_factory.getbasetemp() / "repos", name, **{"image": image, **fields}
    )


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path, monkeypatch):
    """No folder and no process. The tests' own background commands are all ``sleep 987``."""
    scratch = tmp_path / "sandboxes"
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    before = set(psutil.pids())
    yield
    assert not [path for path in scratch.iterdir() if not path.name.startswith("torchinductor")]
    strays = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline() if process.pid not in before | {os.getpid()} else []
            if words in (["sleep", "987"], ["yes"]) or any(str(scratch) in word for word in words):
                strays.append(process)
    assert not psutil.wait_procs(strays, timeout=3)[1]


@pytest.fixture
def swe(tmp_path, capsys):
    """Runs ``prepare`` on some rows, and then a ``swe`` command. Gives its status, its JSON lines and its messages."""

    def run(action, rows, *arguments):
        lines = (json.dumps({"problem_statement": f"Mend {index}.", **row}) for index, row in enumerate(rows))
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        assert main(["prepare", str(tmp_path / "rows.jsonl"), "--out", str(tmp_path / "tasks.parquet")]) == 0
        capsys.readouterr()
        status = main(["swe", action, str(tmp_path / "tasks.parquet"), *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines() if line.startswith("{")], err

    return run


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def install(name, body):
        (tmp_path / name).write_text(f'#!/bin/bash\necho "${{@:1:20}}" | head -1 >> {tmp_path}/calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        return tmp_path / "calls"

    return install
