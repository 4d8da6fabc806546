"""The demo's task: write the running sums, modulo 10, of a string of digits. "3829" gives "3132".

Each digit of the answer builds on the one before, and one wrong digit fails the rollout.
"""

import random
from itertools import accumulate
from pathlib import Path
from typing import Any

DIGITS = 8


def solve(problem: str) -> str:
    return "".join(str(total % 10) for total in accumulate(map(int, problem)))


def problems(count: int, seed: int) -> list[str]:
    """``count`` different problems."""
    return [f"{number:0{DIGITS}d}" for number in random.Random(seed).sample(range(10**DIGITS), count)]


def write_parquet(path: Path, questions: list[str]) -> None:
    """Write problems in verl's dataset format."""
    import pyarrow
    import pyarrow.parquet

    rows = [
        {
            "data_source": "running_sums",
            "prompt": [{"role": "user", "content": question}],
            "reward_model": {"style": "rule", "ground_truth": solve(question)},
            "extra_info": {"index": index},
        }
        for index, question in enumerate(questions)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, Any] | None = None
) -> dict[str, float]:
    correct = float(solution_str == ground_truth)
    return {"score": correct, "acc": correct}
