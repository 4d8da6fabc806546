"""How soon each method reaches a score, in priced step time. docs/evidence.md has the method.

python benchmarks/bench_learning.py tune chains       # each arm's learning rate and mini-batches, on the tuning seeds
python benchmarks/bench_learning.py report chains     # that, and then every arm on other seeds
python benchmarks/bench_learning.py report words --data FOLDER     # with the output of examples/word_problems.py
python benchmarks/bench_learning.py tables            # prints the tables, and draws docs/benchmarks.png

Finished runs are kept in --out and not repeated, so name an empty folder after changing the code.
"""

import argparse
import os
from functools import partial
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")  # one run for each core

from learning.arms import ARMS, MAIN_ARMS
from learning.protocol import RULES


def learners(task: str, options: argparse.Namespace) -> partial:
    if task == "chains":
        from learning.chains import Chains

        return partial(Chains)
    if task == "words":
        from learning.words import Words

        return partial(Words, options.data)
    from learning.policy import warm_started
    from learning.rollouts import Tables
    from learning.tasks import TASKS

    return partial(Tables, TASKS[task], warm_started(TASKS[task], options.models))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=["tune", "report", "tables"])
    parser.add_argument("task", nargs="?", choices=RULES)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(MAIN_ARMS))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--models", type=Path, default=Path("build/learning"), help="where warm starts are kept")
    parser.add_argument("--data", type=Path, help="the problems of `words`")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if options.stage == "tables":
        from learning.tables import show

        show(options.out, Path(__file__).parents[1] / "docs" / "benchmarks.png")
        return
    if options.task is None or (options.task == "words" and options.data is None):
        parser.error("Name a task, and give `words` its --data.")
    from learning.sweeps import Sweep

    sweep = Sweep(options.out, options.task, learners(options.task, options), options.workers)
    {"tune": sweep.tune, "report": sweep.report}[options.stage](options.arms)


if __name__ == "__main__":
    main()
