"""Runs ``verl-ext check`` in this process, and holds a Ray cluster for a job to join."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet
import pytest

from harness.lab import kill_tree
from harness.settings import ACTOR, MODEL, ROLLOUT
from verl_ext.cli import main
from verl_ext.cpu.launch import cpu_environment

RECIPES = Path(__file__).parents[2] / "recipes"
JOB = (
    f"+ext=both algorithm.adv_estimator=grpo {MODEL}.path=Qwen/Qwen3-8B {ROLLOUT}.name=vllm {ROLLOUT}.n=4 "
    f"data.train_batch_size=4 {ACTOR}.ppo_mini_batch_size=4 {ACTOR}.use_dynamic_bsz=True {ACTOR}.use_kl_loss=True "
    "data.max_prompt_length=1000 data.max_response_length=3001 "
    "data.train_files=rows.parquet data.val_files=rows.parquet"
).split()
ROW = {
    "data_source": "openai/gsm8k",
    "prompt": [{"role": "user", "content": "What is 3 + 4?"}],
    "reward_model": {"style": "rule", "ground_truth": "7"},
}
_HOLD = """
import sys, ray
context = ray.init(address="local", include_dashboard=False, num_cpus=32, num_gpus=1)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


def recipe(name):
    return ["--config-dir", str(RECIPES), "--config-name", name]


@pytest.fixture
def check(capsys, monkeypatch, tmp_path):
    """Gives the status and the output of a check on a login node, in ``tmp_path``, where it must write nothing."""
    for name in ("RAY_ADDRESS", "DATA_DIR", "RUNS_DIR", "VERL_EXT_CHECKS", "VERL_EXT_GPU_GB"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        before = set(tmp_path.rglob("*"))
        try:
            status = main(["check", *map(str, arguments)])
        except SystemExit as exit:
            return 1, f"{exit.code} {capsys.readouterr().err}"
        output = capsys.readouterr()
        assert set(tmp_path.rglob("*")) == before
        return status, re.sub(" +", " ", output.out + output.err)

    return run


def write(path, row=ROW, count=8):
    rows = [{name: value for name, value in row.items() if value is not None}] * count
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def job(check, tmp_path):
    write(tmp_path / "rows.parquet")
    return lambda overrides="", *more: check(*JOB, *overrides.split(), *more)


def assert_refused(result, *texts):
    status, output = result
    errors = "\n".join(line for line in output.splitlines() if not line.startswith("Warning"))
    assert status == 1 and all(text in errors for text in texts), output


def assert_passes(result, *warnings):
    status, output = result
    lines = [line for line in output.splitlines() if line.startswith("Warning")]
    assert status == 0 and len(lines) == len(warnings), output
    assert all(text in line for text, line in zip(warnings, lines, strict=True)), output
    return output


@contextmanager
def ray_cluster(folder, variables):
    """A node that works in ``folder``, started as ``train --cpu`` starts Ray. Gives the environment to join it with."""
    with cpu_environment() as environment:
        environment = {**variables, **environment, "PYTHONPATH": variables.get("PYTHONPATH", "")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", _HOLD], cwd=folder, env=environment, text=True, **pipes) as holder:
            try:
                address = holder.stdout.readline().strip()
                assert address, "Ray did not start"
                yield {**environment, "RAY_ADDRESS": address}
            finally:
                kill_tree(holder)
