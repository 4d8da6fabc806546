"""The package, installed outside the checkout: its choices, ``init``, and the demo's memory and sockets."""

import contextlib
import ipaddress
import json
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

from verl_ext.choices import CHOICES, configure
from verl_ext.cli import main
from verl_ext.config import parse_config

ROOT = Path(__file__).parents[2]


def install(folder, *source):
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
        *source,
    ]
    subprocess.run(pip, check=True)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # its own .pth files are not read
    return folder / "bin" / "verl-ext"


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True, capture_output=True
    )
    return install(folder / "venv", next(folder.glob("*.whl")))


def without_checkout():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def files_in(folder):
    paths = [*folder.glob("recipes/**/*.*"), folder / "scripts" / "slurm.sh"]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    "source",
    [
        pytest.param([], id="wheel"),
        pytest.param([f"git+file://{ROOT}"], id="git", marks=pytest.mark.slow),
        pytest.param(["--editable", ROOT], id="editable", marks=pytest.mark.slow),
    ],
)
def test_init_writes_the_recipes_and_a_launcher_that_runs(source, from_wheel, tmp_path):
    command = install(tmp_path / "venv", *source) if source else from_wheel
    subprocess.run([command, "init", "my runs/first"], cwd=tmp_path, env=without_checkout(), check=True)
    folder = tmp_path / "my runs" / "first"
    assert files_in(folder) == files_in(ROOT)
    assert b"ray start" in subprocess.check_output(["scripts/slurm.sh", "--dry-run"], cwd=folder)


def test_pip_leaves_a_teams_own_verl_and_its_stack_alone(from_wheel, tmp_path):
    theirs = {"verl": "0.10.0.dev0+g1dda039", "TransferQueue": "0.1.9", "torch": "2.9.0", "transformers": "5.5.3"}
    venv.create(tmp_path)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for name, version in theirs.items():
        (info := packages / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (wheel,) = from_wheel.parents[2].glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin" / "python", "install", "--quiet", "--no-index"]
    report = subprocess.check_output([*pip, "--dry-run", "--report=-", f"{wheel}[math]"], env=without_checkout())
    assert [each["metadata"]["name"] for each in json.loads(report)["install"]] == ["verl-ext"]


def test_init_fills_in_what_is_missing_and_keeps_what_the_user_changed(tmp_path, capsys):
    changed, missing = Path("recipes/task/math.yaml"), Path("recipes/task/swe.yaml")
    assert main(["init", str(tmp_path)]) == 0
    (tmp_path / changed).write_text("mine")
    (tmp_path / missing).unlink()
    assert main(["init", str(tmp_path)]) == 0
    assert files_in(tmp_path) == {**files_in(ROOT), changed: b"mine"}
    assert re.findall("Kept (.*?),", capsys.readouterr().out) == [str(tmp_path / changed)]
    assert main(["init", str(tmp_path / changed)]) == 1 and "Not a directory" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", [False, True])
def test_every_choice_is_found_by_stock_main_ppo_and_in_a_users_recipe(from_wheel, tmp_path, recipe):
    """Hydra's multirun composes each in turn, and runs the start-up checks; the trainer's own start is replaced."""
    (tmp_path / "mine.yaml").write_text("defaults: [ppo_trainer, {ext: both}, _self_]\n")
    program = (
        "import json, sys, verl_ext, verl.trainer.main_ppo as m; from omegaconf import OmegaConf;"
        "m.validate_config = lambda *a, **k: None;"
        "m.run_ppo = lambda c, **k: print('FOUND', json.dumps([verl_ext.__file__, OmegaConf.to_container(c.ext)]));"
        "m.main()"
    )
    choices = ["thin", "prefix_32b"] if recipe else CHOICES
    own = ["--config-dir", tmp_path, "--config-name", "mine"] if recipe else []
    arguments = [*own, "--multirun", "+" * (not recipe) + f"ext={','.join(choices)}"]
    arguments += ["algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=8"]
    arguments += ["actor_rollout_ref.rollout.name=vllm", "actor_rollout_ref.actor.use_dynamic_bsz=True"]
    command = [from_wheel.with_name("python"), "-c", program, *arguments]
    result = subprocess.run(command, cwd=tmp_path, env=without_checkout(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    found = [json.loads(line) for line in re.findall("^FOUND (.*)", result.stdout, re.MULTILINE)]
    assert all(Path(module).is_relative_to(from_wheel.parents[1]) for module, _ in found)
    settings = [parse_config({key: value for key, value in ext.items() if key != "plugin"}) for _, ext in found]
    assert settings == [configure(choice) for choice in choices]


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_the_installed_demo_learns_on_loopback_within_8_gib(source, from_wheel, tmp_path):
    command = from_wheel if source == "wheel" else install(tmp_path / "venv", f"git+file://{ROOT}")
    environment = without_checkout()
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
    report, rollouts = (Path(line.partition("): ")[2]).read_text() for line in output.splitlines()[-2:])
    assert "Score against wall time" in report and "all 112 groups of 7 steps" in rollouts
    assert 2**30 < peak < 8 * 2**30
    assert addresses and all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses)
