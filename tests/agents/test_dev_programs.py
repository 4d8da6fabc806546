"""``scripts/dev_setup.sh`` on a machine that lacks programs. Stand-ins install them, into a copy of the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def machine(tmp_path):
    """Runs a script with only a few basic programs on the PATH, and the given stand-ins."""
    (tmp_path / "scripts").mkdir()
    (folder := tmp_path / "bin").mkdir()
    for name in ("dev_setup.sh", "dev_programs.sh"):
        shutil.copy(SCRIPTS / name, tmp_path / "scripts")
    for name in ("dirname", "env", "head", "ln", "true", "unshare"):
        (folder / name).symlink_to(shutil.which(name))

    def run(script, **stand_ins):
        for name, body in {"sudo": 'shift; "$@"', **stand_ins}.items():
            (folder / name).write_text(f"#!/bin/bash\n{body}\n")
            (folder / name).chmod(0o755)
        variables = {"PATH": str(folder), "PYTHON": sys.executable, "REAL_PATH": os.environ["PATH"]}
        command = [tmp_path / "scripts" / script]
        return subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("stand_ins", [{}, {"apt-get": "exit 100"}])
def test_set_up_stops_at_once_and_names_what_it_cannot_install(machine, stand_ins, tmp_path):
    result = machine("dev_setup.sh", **stand_ins)
    assert result.returncode == 1 and result.stderr.endswith(
        "sudo apt-get install bubblewrap chromium chromium-driver git\n"
    )
    assert not (tmp_path / ".venv").exists()


def test_set_up_stops_where_no_sandbox_can_start(machine):
    result = machine("dev_setup.sh", git="", chromium="", chromedriver="", bwrap="echo No permissions >&2; exit 1")
    assert result.returncode == 1 and "user namespaces, which this machine refuses (No permissions)" in result.stderr


def test_set_up_installs_what_is_missing(machine, tmp_path):
    programs = "name=${name/bubblewrap/bwrap}; name=${name/chromium-driver/chromedriver}"
    apt = f'for name; do {programs}; ! real=$(PATH=$REAL_PATH type -P -- "$name") || ln -s "$real" bin; done'
    result = machine("dev_programs.sh", **{"apt-get": apt, "micromamba": 'echo "$@"'})
    assert result.returncode == 0
    assert all((tmp_path / "bin" / name).exists() for name in ("bwrap", "chromium", "chromedriver", "git"))
    assert f"--prefix {tmp_path}/build/apptainer" in result.stdout
