"""Compares ``verl-ext scan``'s forecast of a step's tokens with real runs from the same model, on a CPU.

python benchmarks/bench_forecast.py FOLDER "+ext=thin" "+ext=both" ...

The stock run, and any other that FOLDER already holds, is not repeated. Each takes a few minutes.
"""

import re
import statistics
import sys
from pathlib import Path

from verl_ext.commands.launcher import start
from verl_ext.commands.scan.command import scan
from verl_ext.commands.scan.options import auto_at
from verl_ext.config import PrefixConfig
from verl_ext.core.price import Tokens
from verl_ext.io.logs import read_metrics
from verl_ext.overrides import quote
from verl_ext.tasks import running_sums

STEPS, FIRST_COMPARED, PROMPTS, BATCH = 6, 3, 96, 32


def train(root: Path, option: str) -> Path:
    folder = root / (re.sub(r"\W+", "_", option).strip("_") or "stock")
    log = folder / "metrics.jsonl"
    if log.exists() and STEPS in read_metrics(log):
        return folder
    folder.mkdir(exist_ok=True)
    overrides = [
        *option.split(),
        *["ext.replay.warmup_steps=0"] * bool(option),
        "algorithm.adv_estimator=grpo",
        *(f"data.{name}_files={quote(root / 'train.parquet')}" for name in ("train", "val")),
        *(f"data.{key}" for key in (f"train_batch_size={BATCH}", "max_prompt_length=16", "max_response_length=12")),
        f"reward.custom_reward_function.path=pkg://{running_sums.__name__}",
        f"actor_rollout_ref.model.path={quote(root / 'model')}",
        "actor_rollout_ref.actor.optim.lr=1e-4",
        f"actor_rollout_ref.actor.ppo_mini_batch_size={BATCH // 2}",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=8192",
        "actor_rollout_ref.rollout.n=8",
        *(f"trainer.{key}" for key in (f"total_training_steps={STEPS}", "val_before_train=false", "logger=[file]")),
        f"trainer.rollout_data_dir={quote(folder / 'dumps')}",
        f"trainer.default_local_dir={quote(folder / 'checkpoints')}",
        f"hydra.run.dir={quote(folder / 'hydra')}",
    ]
    variables = {"VERL_FILE_LOGGER_PATH": str(log), "OMP_NUM_THREADS": "1"}
    with open(folder / "verl.log", "wb") as output, start(overrides, True, variables, output) as process:
        if process.wait():
            sys.exit(f"{option} failed: see {folder / 'verl.log'}")
    return folder


def main(root: Path, options: list[str]) -> None:
    if not (root / "model").exists():
        from verl_ext.commands.demo.model import warm_start

        warm_start(root / "model")
    running_sums.write_parquet(root / "train.parquet", running_sums.problems(PROMPTS, seed=1))
    stock = train(root, "")
    forecast = scan(stock / "dumps", PrefixConfig(), None, stock / "metrics.jsonl").forecast
    print(f"| Forecast / real | {' | '.join(Tokens._fields)} |\n|---|---|---|---|")
    for option in options:
        if option == "+ext=auto":  # at the stock run's share of generation
            option, _ = auto_at(forecast.timing.generation_share)
        steps = [values for step, values in read_metrics(train(root, option) / "metrics.jsonl").items()]
        real = [
            statistics.fmean(each[f"ext/tokens/{n}"] for each in steps[FIRST_COMPARED - 1 :]) for n in Tokens._fields
        ]
        pairs = zip(forecast.usages[option].tokens, real, strict=True)
        print(f"| `{option}` | {' | '.join(f'{a:,.0f} / {b:,.0f} ({a / b - 1:+.0%})' for a, b in pairs)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
