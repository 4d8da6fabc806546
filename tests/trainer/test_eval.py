import json
import subprocess
import sys

import pyarrow.parquet
import pytest
from harness.checking import ray_cluster
from harness.settings import MODEL, ROLLOUT

from verl_ext.core.scores import scores as validation_scores
from verl_ext.cpu.launch import cpu_arguments
from verl_ext.io.logs import read_metrics
from verl_ext.tasks import running_sums

PROBLEMS = {"first": 6, "it's second": 10, "no acc": 5, "signed": 4, "broken": 1}
CRASHED = {"first": 0, "it's second": 8, "no acc": 4, "signed": 4, "broken": 4}
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info, **_):
    if data_source != "first" and extra_info["index"] == 0:
        raise RuntimeError("the grader fell over")
    if data_source == "it's second" and extra_info["index"] == 1:
        return {"score": float("nan"), "acc": 1.0}
    right = float(solution_str == ground_truth or extra_info["index"] == 2) * (extra_info["index"] != 3)
    if data_source == "signed":
        return 2 * right - 1
    return {"score": right} if data_source == "no acc" else {"score": right, "acc": right}
"""


def test_a_sharded_checkpoint_is_scored_as_validation_scores_it_and_a_crash_is_a_failure(runs, lab, tmp_path):
    checkpoint = tmp_path / "global_step_6"
    subprocess.run(["cp", "-r", runs.one_rank.checkpoints / checkpoint.name, tmp_path], check=True)
    (checkpoint / "actor" / "huggingface" / "model.safetensors").unlink()
    for name, problems in PROBLEMS.items():
        running_sums.write_parquet(tmp_path / f"{name}.parquet", running_sums.problems(problems, seed=problems))
        table = pyarrow.parquet.read_table(tmp_path / f"{name}.parquet")
        pyarrow.parquet.write_table(
            table.set_column(0, "data_source", [[name] * problems]), tmp_path / f"{name}.parquet"
        )
    (tmp_path / "reward.py").write_text(REWARD)
    command = [
        sys.executable,
        "-m",
        "verl_ext.cli",
        "eval",
        "--cpu",
        "-k",
        "4",
        checkpoint,
        *tmp_path.glob("*.parquet"),
    ]
    overrides = [
        f"{MODEL}.path={lab.model}",
        "data.max_response_length=12",
        f"{ROLLOUT}.max_model_len=64",
        f"reward.custom_reward_function.path={tmp_path / 'reward.py'}",
        "trainer.logger=[console,file]",
        lab.fast_start,
    ]
    result = subprocess.run([*command, *overrides], cwd=tmp_path, env=lab.environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    out = tmp_path / "verl-ext-eval"
    scores, log = json.loads((out / "scores.json").read_text()), (out / "verl.log").read_text()
    assert "setting global step to 6" in log
    assert {name: values["problems"] for name, values in scores.items()} == PROBLEMS
    generations = [json.loads(line) for line in (out / "generations" / "6.jsonl").read_text().splitlines()]
    assert len(generations) == 4 * (sum(PROBLEMS.values()) - 4)
    passes = sum(values["avg@4"][0] * values["problems"] * 4 for values in scores.values())
    assert 0 < passes == pytest.approx(sum(each["reward"] == 1 for each in generations))
    logged = read_metrics(out / "metrics.jsonl")[6]
    for name, values in scores.items():
        share = values["avg@4"][0]
        assert validation_scores(logged)[name] == pytest.approx(2 * share - 1 if name == "signed" else share)
        assert values["crashed"] == logged[f"val-aux/{name}/crashed"] == CRASHED[name]
        assert values.get("mean_tokens") == logged.get(f"val-aux/{name}/response_length/mean")
        assert values["avg@4"] == pytest.approx(values["pass@1"]) and values["pass@4"][0] >= values["pass@2"][0]
        assert f"{share:.1%}" in result.stdout
    assert scores["first"]["mean_tokens"] == pytest.approx(9, abs=0.3) and "mean_tokens" not in scores["broken"]


@pytest.mark.slow
def test_a_recipes_checkpoint_is_scored_on_a_running_cluster_and_the_run_is_left_as_it_was(runs, lab, tmp_path):
    """As ``slurm.sh eval`` launches it, with the arguments that trained it."""
    run, suite = runs.math_recipe, tmp_path / "sums.parquet"
    running_sums.write_parquet(suite, running_sums.problems(3, seed=1))

    def files():
        return {path: path.lstat().st_mtime_ns for path in run.checkpoints.parent.rglob("*")}

    before = files()
    arguments = [each for each in cpu_arguments(run.arguments) if not each.startswith("++ray_kwargs")]
    with ray_cluster(tmp_path, {**lab.environment, "PROBE_FOLDER": str(tmp_path)}) as environment:
        result = subprocess.run(
            [sys.executable, "-m", "verl_ext.cli", "eval", run.checkpoints, suite, *arguments],
            cwd=tmp_path,
            env={**environment, "VERL_FILE_LOGGER_PATH": str(run.checkpoints.parent / "metrics.jsonl")},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stderr

    out = tmp_path / "verl-ext-eval"
    assert "Connecting to existing Ray cluster" in (out / "verl.log").read_text()
    (scores,) = json.loads((out / "scores.json").read_text()).values()
    assert (scores["problems"], scores["crashed"]) == (3, 0) and "avg@16" in scores  # the recipe's 16 samples
    assert len((out / "generations" / "1.jsonl").read_text().splitlines()) == 48
    assert files() == before
