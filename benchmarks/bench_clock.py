"""Time to a target on a model of a cluster: verl's own trainer, against paced servers and a paced engine.

python benchmarks/bench_clock.py run --data FILE    # seconds for a batch of prompts; clock/mixes.py describes the file
python benchmarks/bench_clock.py learn              # batches to the target on `chains`, as stale as the clock showed
python benchmarks/bench_clock.py tables

No GPU is used or timed. clock/hardware.py has the constants. Validation and checkpoints are left out of every arm.
Finished runs are kept in --out and not repeated, so name an empty folder after changing the code.
"""

import argparse
import itertools
import os
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TQDM_DISABLE="1", VERL_LOGGING_LEVEL="WARNING")

from clock import arms
from clock.hardware import MODELS
from clock.mixes import MIXES
from clock.results import SCALE, Run

from verl_ext.cpu.launch import cpu_environment


def run(options: argparse.Namespace) -> None:
    with cpu_environment() as environment:
        # The rest of the CPU back end would make verl's sampler poll more often than it does on a cluster.
        os.environ.update(environment, VERL_USE_EXTERNAL_MODULES="verl_ext.cpu.platform", RAY_ENABLE_AUTO_CONNECT="0")
        import ray
        import verl  # noqa: F401  (it loads the plugin, which must come before its trainer)
        from clock.runs import make

        if options.storage == "ray":
            ray.init("local", num_cpus=8, include_dashboard=False)
        try:
            grid = itertools.product(options.models, options.mixes, options.arms, [options.scale], [options.storage])
            make(itertools.starmap(Run, grid), options.data, options.out / "clock.jsonl", options.steps)
        finally:
            ray.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=["run", "learn", "tables"])
    parser.add_argument("--data", type=Path, help="the lengths and passes of real responses")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=list(MIXES))
    parser.add_argument("--arms", nargs="+", choices=arms.arms("32b", "hard_16k"), default=arms.MAIN)
    scales = [2**power for power in range(8)]
    parser.add_argument("--scale", type=int, choices=scales, default=SCALE, help="real tokens for each stored one")
    parser.add_argument("--storage", choices=["memory", "ray"], default="memory", help="ray is TransferQueue itself")
    parser.add_argument("--steps", type=int, help="of each run")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.stage == "run":
        if options.data is None:
            parser.error("Give `run` its --data.")
        run(options)
    elif options.stage == "learn":
        from clock.batches import learn

        learn(options.out, options.mixes, options.arms)
    else:
        from clock.tables import show

        show(options.out)


if __name__ == "__main__":
    main()
