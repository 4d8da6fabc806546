"""Whether the price of a step holds on a clock, through stock ``main_ppo`` on ``sums``.

python benchmarks/bench_clock.py

The CPU server is slowed until generation is 70% of a stock step. A speed-up to a target is the speed-up of each
step times a ratio of steps, which the clock and the price share, so only steps are compared. Use an idle machine.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet
from learning import protocol
from learning.policy import warm_started
from learning.rollouts import TRAINING_PROBLEMS
from learning.tasks import TASKS

from verl_ext.commands.launcher import start, stopped_early
from verl_ext.core.price import Tokens, price
from verl_ext.io.logs import read_metrics
from verl_ext.overrides import quote

TASK, SHARE = TASKS["sums"], 0.7
WARM_UP, CALIBRATED, STEPS = 2, 10, 24
"""Stock GRPO's pace is adjusted between the first two of these steps. All arms are timed from the second on."""
ARMS = {"grpo": ["+ext=none"], "auto": ["+ext=auto"]}
_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
Steps = list[dict[str, float]]


def overrides(model: Path, folder: Path) -> list[str]:
    """Writes the data and the agent's entry into ``folder``."""
    rows = [
        {"data_source": TASK.name, "prompt": [{"role": "user", "content": "="}], "extra_info": {"problem": problem}}
        for problem in TASK.problems(TRAINING_PROBLEMS, 1)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
    (folder / "agent.yaml").write_text("- {name: task, _target_: learning.agent.TaskLoop}\n")
    return [
        *(f"data.{part}_files={quote(folder / 'train.parquet')}" for part in ("train", "val")),
        *(f"data.train_batch_size={protocol.PROMPTS}", "data.max_prompt_length=14", "data.seed=0"),
        *(f"data.max_response_length={TASK.response_tokens}", f"actor_rollout_ref.model.path={quote(model)}"),
        *(f"{_ACTOR}.optim.lr=1.7e-3", f"{_ACTOR}.clip_ratio_high={protocol.CLIP_HIGH}"),
        *(f"{_ACTOR}.ppo_mini_batch_size={protocol.PROMPTS // 2}", f"{_ACTOR}.ppo_max_token_len_per_gpu=8192"),
        *(
            "algorithm.adv_estimator=grpo",
            f"{_ROLLOUT}.n={protocol.GROUP}",
            f"{_ROLLOUT}.agent.default_agent_loop=task",
        ),
        f"{_ROLLOUT}.agent.num_workers=1",
        f"{_ROLLOUT}.agent.agent_loop_config_path={quote(folder / 'agent.yaml')}",
        *(f"trainer.total_training_steps={STEPS}", "trainer.val_before_train=false", "trainer.resume_mode=disable"),
        *("trainer.logger=[file]", f"hydra.run.dir={quote(folder / 'hydra')}"),
    ]


def train(arguments: Sequence[str], folder: Path, after_step: Callable[[Steps], None]) -> Steps:
    log, metrics, steps = folder / "verl.log", folder / "metrics.jsonl", []
    metrics.write_text("")
    variables = {
        **{"PACE_FILE": str(folder / "pace"), "OMP_NUM_THREADS": "1", "VERL_FILE_LOGGER_PATH": str(metrics)},
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
        "VERL_USE_EXTERNAL_MODULES": "verl_ext.cpu.register,learning.pace",
    }
    with open(log, "wb") as file, start(arguments, True, variables, file) as run:
        while len(steps) < STEPS:
            has_ended = run.poll() is not None
            if metrics.read_text().count("\n") > len(steps):
                after_step(steps := list(read_metrics(metrics).values()))
            elif has_ended:
                raise stopped_early(run.returncode, log)
            time.sleep(0.05)
    return steps


def mean(steps: Steps, name: str) -> float:
    return float(np.mean([each[name] for each in steps]))


def set_pace(folder: Path, seconds: float) -> None:
    (folder / "draft").write_text(str(seconds))
    (folder / "draft").replace(folder / "pace")


def calibrate(folder: Path, steps: Steps) -> None:
    if WARM_UP < len(steps) < CALIBRATED and len(steps) % 2:
        rest = mean(steps[WARM_UP:], "timing_s/step") - mean(steps[WARM_UP:], "timing_s/gen")
        missing = rest * SHARE / (1 - SHARE) - steps[-1]["timing_s/gen"]
        set_pace(folder, max(float((folder / "pace").read_text()) + missing / (2 * TASK.response_tokens), 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, default=Path("build/learning"), help="where warm starts are kept")
    model, stock = warm_started(TASK, parser.parse_args().models.absolute()), None
    with tempfile.TemporaryDirectory() as name:
        set_pace(folder := Path(name), 0)
        for arm, keys in ARMS.items():
            after_step = (lambda steps: calibrate(folder, steps)) if stock is None else (lambda steps: None)
            steps = train([*overrides(model, folder), *keys], folder, after_step)[CALIBRATED:]
            tokens = Tokens(*(mean(steps, f"ext/tokens/{kind}") for kind in Tokens._fields))
            seconds = {part: round(mean(steps, f"timing_s/{part}"), 3) for part in ("step", "gen", "update_actor")}
            stock = stock or (tokens, seconds["step"])
            speed_ups = {"clock": stock[1] / seconds["step"], "priced": 1 / price(tokens, stock[0], SHARE)}
            print(json.dumps({"arm": arm, **seconds, **tokens._asdict(), **speed_ups}), flush=True)


if __name__ == "__main__":
    main()
