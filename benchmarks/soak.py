"""Trains for many steps through verl on a CPU, and checks that stored rows, descriptors and memory stay flat.

python benchmarks/soak.py --steps 300
"""

import argparse
import contextlib
import gc
import json
import os
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

PROMPTS, GROUP, CAPACITY = 4, 8, 64
MAX_MEMORY_GROWTH, MAX_DESCRIPTOR_GROWTH = 0.05, 0.02


def measure(log: Path, launcher: int) -> None:
    """Runs in verl's trainer, at the start of each step."""
    import transfer_queue as tq

    memory: Counter[str] = Counter()
    descriptors = 0
    for process in psutil.Process(launcher).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            memory[_name(process)] += (process.memory_info().rss - process.memory_info().shared) / 2**20
            descriptors += process.num_fds()
    keys = sum(map(len, tq.kv_list().values()))
    with open(log, "a") as file:
        sample = {"keys": keys, "descriptors": descriptors, "memory_mib": memory.total(), "processes": memory}
        print(json.dumps({**sample, "trainer_objects": len(gc.get_objects())}), file=file)


def _name(process: psutil.Process) -> str:
    """A Ray actor's class, or else the program or its script."""
    words = " ".join(process.cmdline()).split() or [process.name()]
    if words[0].startswith("ray::"):
        return words[0].partition(".")[0]
    return Path(next((word for word in words if word.endswith(".py")), words[0])).name


def train(folder: Path, steps: int, overrides: list[str]) -> list[dict[str, Any]]:
    from verl_ext.commands.demo.model import warm_start
    from verl_ext.commands.launcher import start
    from verl_ext.tasks import running_sums

    warm_start(folder / "model")
    running_sums.write_parquet(folder / "train.parquet", running_sums.problems(256, seed=3))
    arguments = [
        *("+ext=both", "ext.replay.warmup_steps=0", f"ext.replay.capacity={CAPACITY}", "algorithm.adv_estimator=grpo"),
        *(f"data.train_files={folder}/train.parquet", f"data.val_files={folder}/train.parquet"),
        *(f"data.train_batch_size={PROMPTS}", "data.val_max_samples=8", "data.max_response_length=12"),
        f"reward.custom_reward_function.path=pkg://{running_sums.__name__}",
        f"actor_rollout_ref.model.path={folder}/model",
        f"actor_rollout_ref.rollout.n={GROUP}",
        "actor_rollout_ref.actor.ppo_mini_batch_size=2",
        "actor_rollout_ref.actor.optim.lr=1e-6",  # the model stays poor, so both methods stay busy
        *(f"trainer.total_training_steps={steps}", f"trainer.total_epochs={steps}", "trainer.val_before_train=false"),
        *("trainer.test_freq=10", "trainer.save_freq=10", "trainer.max_actor_ckpt_to_keep=1"),
        *(f"trainer.default_local_dir={folder}/checkpoints", f"hydra.run.dir={folder}/hydra", *overrides),
    ]
    variables = {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent.absolute()), os.getenv("PYTHONPATH")])),
        "VERL_USE_EXTERNAL_MODULES": "verl_ext.cpu.register,soak",
        "SOAK": json.dumps([str(folder / "soak.jsonl"), os.getpid()]),
    }
    with open(folder / "verl.log", "wb") as log, start(arguments, True, variables, log) as process:
        if process.wait():
            sys.exit((folder / "verl.log").read_text(errors="replace")[-4000:])
    return [json.loads(line) for line in (folder / "soak.jsonl").read_text().splitlines()]


def report(samples: list[dict[str, Any]]) -> list[str]:
    """Compare the first steps with a full pool, after a validation and a save, with the last. Returns the failures."""
    full = [step for step, sample in enumerate(samples) if sample["keys"] >= CAPACITY]
    settled = samples[max(full[0], 10) :] if full else []
    if len(settled) < 10:
        return ["the pool was full for fewer than 10 steps: raise --steps"]
    window = max(5, len(settled) // 10)
    print(f"Medians of the first and last {window} of steps {len(samples) - len(settled) + 1}-{len(samples)}")
    failures = []
    for name, allowed in (("keys", 0), ("descriptors", MAX_DESCRIPTOR_GROWTH), ("memory_mib", MAX_MEMORY_GROWTH)):
        first, last = (statistics.median(each[name] for each in part) for part in (settled[:window], settled[-window:]))
        peak = max(each[name] for each in settled)
        print(f"{name:12} {first:7.0f} -> {last:7.0f}  {last / first - 1:+6.1%}   peak {peak:.0f}")
        if last > first * (1 + allowed):
            failures.append(f"{name} grew by more than {allowed:.0%}")
    ends = settled[:window], settled[-window:]
    if "processes" in settled[0]:
        first, last = (statistics.median(each["trainer_objects"] for each in part) for part in ends)
        print(f"Python objects in the trainer: {first:.0f} -> {last:.0f}. Memory by process, in MiB:")
        for name in settled[-1]["processes"]:
            first, last = (statistics.median(each["processes"].get(name, 0) for each in part) for part in ends)
            print(f"  {name:40} {first:7.1f} -> {last:7.1f}  {last - first:+6.1f}")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", type=Path, help="a new folder, in which the log and each step's sample are kept")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.out or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=options.out is None)
        failures = report(train(folder, options.steps, options.overrides))
    sys.exit("; ".join(failures) or None)


if __name__ == "__main__":
    main()
elif "SOAK" in os.environ:  # imported by verl, in the run that main() starts
    import wrapt

    def _measured_step(original: Any, _: Any, args: tuple, kwargs: dict) -> Any:
        log, launcher = json.loads(os.environ["SOAK"])
        measure(Path(log), launcher)
        return original(*args, **kwargs)

    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, "PPOTrainer.step", _measured_step),
        "verl.trainer.ppo.v1.trainer_base",
    )
