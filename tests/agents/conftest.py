import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import repos

PROGRAMS = (
    "bash sh cat chmod cp dirname base64 env git head id kill ln ls mkdir mktemp mv python3 rm setsid sleep sha256sum"
)
PROGRAMS += " find sort tar touch true xargs yes"
PACKAGES = "pytest _pytest pluggy iniconfig packaging attr py py.py pygments"


def copy_into(root, path):
    target = root / path.relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        unused = shutil.ignore_patterns("config-*", "test", "lib2to3", "pydoc_data", "distutils", "lexers")
        shutil.copytree(path, target, dirs_exist_ok=True, ignore=unused, ignore_dangling_symlinks=True)
    elif path.exists():
        shutil.copy(path, target)


@pytest.fixture(scope="session")
def apptainer_image(tmp_path_factory):
    """A root file system made of this machine's own programs, as no registry is in reach."""
    if shutil.which("apptainer") is None:
        pytest.skip("apptainer is not installed")
    root = tmp_path_factory.mktemp("image")
    programs = [Path("/usr/bin", name) for name in PROGRAMS.split()]
    libraries = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    stdlib = Path("/usr/lib", Path("/usr/bin/python3").resolve().name)
    packages = [Path("/usr/lib/python3/dist-packages", name) for name in PACKAGES.split()]
    for path in {*programs, *map(Path, re.findall(r"(/\S+) \(0x", libraries)), stdlib, *packages}:
        copy_into(root, path)
    (root / "bin").symlink_to("usr/bin")
    for folder in ("testbed", "tmp", "root", "etc", "proc", "dev", "sys", "var/tmp"):
        (root / folder).mkdir(parents=True)
    for name in ("passwd", "group", "hosts", "hostname", "resolv.conf"):
        (root / "etc" / name).touch()
    trial = subprocess.run(["apptainer", "exec", "--userns", root, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"apptainer does not start here: {trial.stderr}")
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
