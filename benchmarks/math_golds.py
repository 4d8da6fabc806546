"""Grades rewritten and perturbed golds of five public benchmarks. docs/evidence.md says where to get them."""

import argparse
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from math_rewrites import EQUIVALENT, WRONG, bare, variants

from verl_ext.tasks.math.text import last_boxed
from verl_ext.tasks.math_reward import compute_score

Grader = Callable[[str, str], bool]
SETS = {
    "AIME 2024": "aime24",
    "AMC 2023": "amc23",
    "MATH-500": "math500",
    "Minerva": "minerva_math",
    "OlympiadBench": "olympiadbench",
}


def ours(response: str, gold: str) -> bool:
    return bool(compute_score("", response, gold)["score"])


def math_verify(response: str, gold: str) -> bool:
    from math_verify import parse, verify

    return verify(parse(f"\\boxed{{{bare(gold)}}}"), parse(response))


def math_dapo(response: str, gold: str) -> bool:
    from verl.utils.reward_score.math_dapo import compute_score

    return compute_score(response, bare(gold))["acc"]


GRADERS: dict[str, Grader] = {"ours": ours, "math-verify": math_verify, "math_dapo": math_dapo}


def read_rows(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def gold_of(row: dict) -> str:
    if "final_answer" in row:
        return ", ".join(row["final_answer"])
    return str(row["answer"] if "answer" in row else last_boxed(row["solution"]))


def measure(name: str, golds: list[str], verbose: bool) -> str:
    """The share of golds that have every rewriting accepted, and the share that have every perturbation rejected."""
    form = "Answer: {}" if name == "math_dapo" else "The final answer is $\\boxed{{{}}}$."
    cells = []
    for rules, right in ((EQUIVALENT, True), (WRONG, False)):
        passed = graded = misses = 0
        for gold in dict.fromkeys(golds):
            answers = variants(gold, rules)
            missed = [rule for rule, answer in answers.items() if GRADERS[name](form.format(answer), gold) != right]
            count = golds.count(gold)
            passed += count * (bool(answers) and not missed)
            graded += count * len(answers)
            misses += count * len(missed)
            if verbose and (missed or not answers):
                print(f"  {gold!r}: {[(rule, answers[rule]) for rule in missed] or 'no rule applies'}")
        cells.append(f"{passed / len(golds):.1%} ({misses} of {graded} missed)")
    return " | ".join(cells)


def replay(name: str, rows: list[dict], verbose: bool) -> str:
    """Agreement with the verdicts that are stored beside a model's real responses."""
    paid, unpaid, seconds = 0, 0, []
    for row in rows:
        for response, stored in zip(row["code"], row["score"], strict=True):
            start = time.perf_counter()
            verdict = GRADERS[name](response, row["answer"])
            seconds.append(time.perf_counter() - start)
            paid, unpaid = paid + (verdict and not stored), unpaid + (stored and not verdict)
            if verbose and verdict != stored:
                print(f"  {row['answer']!r}, stored as {stored}: {response[-150:]!r}")
    return f"{len(seconds)} | {unpaid} rejected that it paid | {paid} paid that it rejected | {median(seconds):.2e} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder that has NAME/test.jsonl for {', '.join(SETS.values())}")
    parser.add_argument("--responses", type=Path, help="Qwen2.5-Math's math_cot_100.jsonl")
    parser.add_argument("--graders", nargs="+", choices=GRADERS, default=list(GRADERS))
    parser.add_argument("--verbose", action="store_true", help="print each miss")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("set | golds | grader | accept every rewriting | reject every perturbation")
    for title, folder in SETS.items():
        golds = [gold_of(row) for row in read_rows(options.data / folder / "test.jsonl")]
        for name in options.graders:
            print(f"{title} | {len(golds)} | {name} | {measure(name, golds, options.verbose)}", flush=True)
    if options.responses:
        print("grader | responses | against Qwen's own grader | | median time")
        for name in options.graders:
            print(f"{name} | {replay(name, read_rows(options.responses), options.verbose)}", flush=True)
