"""The demo, from a wheel installed outside the checkout, watched for memory and sockets."""

import contextlib
import ipaddress
import os
import re
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import psutil
import pytest
from harness.lab import kill_tree

ROOT = Path(__file__).parents[2]


def install(folder, source):
    """A new environment with our package alone, which finds the dependencies in this one."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin" / "python",
        "install",
        "--quiet",
        "--no-deps",
        source,
    ]
    subprocess.run(pip, check=True)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # its own .pth files are not read
    return folder / "bin" / "verl-ext"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_demo_learns_on_loopback_within_8_gib(source, tmp_path, request):
    if source == "git" and not request.config.getoption("--slow"):
        pytest.skip("the same demo again: give --slow")
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True, capture_output=True
        )
    command = install(tmp_path / "venv", next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    demo = subprocess.Popen(
        [command, "demo", "--steps", "7"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    )
    addresses, peak, deadline = set(), 0, time.monotonic() + 900
    try:
        while demo.poll() is None and time.monotonic() < deadline:
            memory = 0
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [psutil.Process(demo.pid), *psutil.Process(demo.pid).children(recursive=True)]:
                    memory += process.memory_info().rss
                    addresses |= {
                        end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end
                    }
            peak = max(peak, memory)
            time.sleep(3)
    finally:
        kill_tree(demo)
    output = demo.stdout.read()
    assert demo.returncode == 0, output
    before, after = map(float, re.search(r"Held-out pass rate +([\d.]+)% -> ([\d.]+)%", output).groups())
    assert after >= before + 10
    assert (
        len(output.splitlines()) < 30 and "actor_rollout_ref" in (tmp_path / "verl-ext-demo" / "verl.log").read_text()
    )
    assert (tmp_path / "verl-ext-demo" / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert 2**30 < peak < 8 * 2**30
    assert addresses and all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses)
