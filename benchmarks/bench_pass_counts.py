"""Plays a real run's pass counts through the prompt memory, and says how much signal each rollout gives.

python benchmarks/bench_pass_counts.py FILE [prompts.max_rest=4 ...]

FILE has a JSON list on each line: one prompt's passes out of 8, epoch by epoch. docs/evidence.md names the source.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from verl_ext.choices import configure
from verl_ext.config import PromptsConfig
from verl_ext.core.prompts.keys import prompt_key
from verl_ext.core.prompts.memory import PromptMemory
from verl_ext.core.records import Episode, Group, Request, Row

GROUP = 8


class Played(NamedTuple):
    gain: float
    """Signal for each rollout, over that of rolling everything. A group's signal is k(n - k)/(n - 1)."""
    kept: float
    """The share of all signal."""
    longest_rest: int


def play(counts: np.ndarray, config: PromptsConfig, seed: int = 0) -> Played:
    """The file has no lengths, so all rollouts cost alike."""
    memory, rng = PromptMemory(config, seed), np.random.default_rng(seed)
    keys = [prompt_key({"raw_prompt": number}) for number in range(len(counts))]
    signal, rollouts, rests, longest = 0.0, 0, np.zeros(len(counts), int), 0
    for epoch in counts.T:
        rests += 1
        for number, (key, passes) in enumerate(zip(keys, epoch.tolist(), strict=True)):
            if not memory.admit(key):
                continue
            scores = rng.permutation(np.arange(GROUP) < passes).tolist()
            episodes = [Episode(key, [Row(key, 1, 1)], 0, float(each), each) for each in scores]
            memory.observe([Group(Request(key, 0, GROUP, key=key), episodes)])
            signal += sum(scores) * (len(scores) - sum(scores)) / (len(scores) - 1)
            rollouts, rests[number] = rollouts + len(scores), 0
        longest = max(longest, int(rests.max()))
    everything = (counts * (GROUP - counts) / (GROUP - 1)).sum()
    return Played(signal / rollouts / (everything / (GROUP * counts.size)), signal / everything, longest)


def read_counts(file: Path) -> np.ndarray:
    return np.array([json.loads(line) for line in file.read_text().splitlines()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("keys", nargs="*", help="under ext., such as prompts.max_rest=4")
    options = parser.parse_args()
    keys = {key: json.loads(value) for key, value in (each.split("=") for each in options.keys)}
    counts, config = read_counts(options.file), configure("none", keys).prompts
    for epochs in (1, 4, 10, 43):
        gain, kept, rest = np.mean([play(counts[:, :epochs], config, seed) for seed in range(5)], axis=0)
        print(
            f"{epochs} epochs: {gain:.2f}x the signal for each rollout, {kept:.0%} of it kept, rests up to {rest:.0f}"
        )


if __name__ == "__main__":
    main()
