"""Holds ``verl-ext report``'s verdict against the learning benchmark, on that benchmark's stored runs.

python benchmarks/bench_verdict.py [RESULTS] [--logs FOLDER]

Each run becomes a log whose seconds are the benchmark's priced time. --logs keeps those of the last generation share.
"""

import argparse
import json
import random
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
from learning.arms import STOCK
from learning.protocol import RULES, SHARES
from learning.results import Outcome
from learning.tables import Reported

from verl_ext.commands.report.verdict import judge
from verl_ext.core.price import Tokens
from verl_ext.io.logs import Metrics

SPLITS, SECONDS_TO_TARGET = 40, 3600


def as_log(outcome: Outcome, task: str, reported: Reported, share: float) -> Metrics:
    def seconds(**tokens: float) -> float:
        point = outcome.arrival._replace(**dict.fromkeys(Tokens._fields, 0) | tokens)
        return SECONDS_TO_TARGET * reported.time(point, share)

    log: Metrics = {0: {}}
    for before, after in pairwise(outcome.curve):
        tokens = Tokens(*(np.subtract(after.tokens, before.tokens) / (after.step - before.step)).tolist())._asdict()
        phases = zip(("gen", "old_log_prob", "update_actor"), tokens.items(), strict=True)
        values = {f"timing_s/{phase}": seconds(**{kind: count}) for phase, (kind, count) in phases}
        values |= {"timing_s/step": seconds(**tokens), **{f"ext/tokens/{kind}": n for kind, n in tokens.items()}}
        log |= {step: dict(values) for step in range(int(before.step) + 1, int(after.step) + 1)}
    for point in outcome.curve:
        log[int(point.step)][f"val-core/{task}/acc/mean@1"] = point.score
    return log


def main(folder: Path, keep: Path | None) -> None:
    calls, false_claims, errors, rng = Counter(), Counter(), [], random.Random(0)
    for task in RULES:
        if STOCK not in (reported := Reported(folder, task)).runs:
            continue
        for share in SHARES:
            arms = {arm: [as_log(each, task, reported, share) for each in runs] for arm, runs in reported.runs.items()}
            for arm, verdict in judge(arms, STOCK, reported.rules.target).items():
                ratio, low, high = map(float, re.findall(r"\d+\.\d+", reported.speed_up(arm, share)))
                theirs = "sooner" if low > 1 else "later" if high < 1 else "no claim"
                ours = (
                    ("sooner" if verdict.estimate.ratio > 1 else "later") if verdict.claims_difference else "no claim"
                )
                calls[theirs, ours] += 1
                errors += [abs(verdict.estimate.ratio / ratio - 1)] if verdict.estimate else []
                print(f"{task} {arm} at {share:.0%}: {reported.speed_up(arm, share)} | {verdict.text}")
        for arm, logs in arms.items():
            for seeds in (size for size in (2, 3, 4, 8) if 2 * size <= len(logs)):
                for drawn in (rng.sample(logs, 2 * seeds) for _ in range(SPLITS)):
                    false_claims[
                        seeds, judge({"a": drawn[:seeds], "b": drawn[seeds:]}, "a")["b"].claims_difference
                    ] += 1
            for seed, log in enumerate(logs if keep else ()):
                (keep / task).mkdir(parents=True, exist_ok=True)
                lines = (json.dumps({"step": step, "data": values}) + "\n" for step, values in log.items())
                (keep / task / f"{arm}-seed{seed}.jsonl").write_text("".join(lines))
    for (theirs, ours), count in sorted(calls.items()):
        print(f"The benchmark says {theirs}, and the verdict {ours}: {count}")
    print(f"Their ratios differ by {np.median(errors):.1%} at the median, and by {max(errors):.1%} at most.")
    for seeds in sorted({seeds for seeds, _ in false_claims}):
        trials = false_claims[seeds, True] + false_claims[seeds, False]
        print(f"Two sets of {seeds} seeds of one arm: a claim in {false_claims[seeds, True] / trials:.1%} of {trials}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("results", nargs="?", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--logs", type=Path)
    options = parser.parse_args()
    main(options.results, options.logs)
