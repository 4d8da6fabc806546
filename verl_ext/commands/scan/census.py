"""Counts over all groups of the dumps."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from verl_ext.config import PrefixConfig, ReplayConfig
from verl_ext.core.prefix.buckets import Bucket, classify
from verl_ext.core.replay.pool import most_rows
from verl_ext.core.signal import PassCount
from verl_ext.io.dumps import DumpedRow

BYTES_PER_PROMPT_TOKEN, BYTES_PER_RESPONSE_TOKEN = 28, 68


class Census:
    def __init__(self, config: PrefixConfig, count_tokens: Callable[[str], int]) -> None:
        self.counts: Counter = Counter()
        self.steps: list[int] = []
        self.largest_group = 0
        self.sums: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
        """Rows, prompt tokens and response tokens: of "all" unprefixed groups, of those with "signal", of the "skewed"
        ones, and of what is left on average when groups are "thinned"."""
        self._config, self._count_tokens = config, count_tokens

    def add(self, rows: Iterable[DumpedRow]) -> None:
        for step, members in groupby(rows, key=lambda row: row.step):
            self.steps.append(step)
            groups: defaultdict[str, dict[int, list[DumpedRow]]] = defaultdict(dict)
            for row in members:
                episodes = groups[row.group]
                episodes.setdefault(len(episodes) if row.episode is None else row.episode, []).append(row)
            for episodes in groups.values():
                self._add_group(list(episodes.values()))

    def _add_group(self, episodes: Sequence[Sequence[DumpedRow]]) -> None:
        """An episode has a row for each of its outputs, and the last has its grade."""
        scores, passed = [each[-1].score for each in episodes], [each[-1].passed for each in episodes]
        if None in passed or (episodes[0][0].ext or {}).get("bucket"):
            self.counts["ungraded" if None in passed else "prefixed"] += 1
            return
        count, tokens = PassCount(passed.count(True), len(passed)), self._count_tokens
        sizes = np.array([np.sum([(1, tokens(r.input), tokens(r.output) or 1) for r in each], 0) for each in episodes])
        self.largest_group = max(self.largest_group, count.size)
        self.counts["groups"] += 1
        self.sums["all"] += sizes.sum(0)
        if len(set(scores)) > 1:
            is_above = np.array(scores) > statistics.fmean(scores)
            minority, majority = sorted((sizes[is_above], sizes[~is_above]), key=len)
            self.sums["signal"] += sizes.sum(0)
            self.sums["thinned"] += minority.sum(0) + len(minority) * majority.mean(0)
        else:
            self.counts["passing" if count.passes else "failing"] += 1
        if count.size >= 4 and (bucket := classify(count, self._config)):
            self.counts.update([bucket, "skewed"])
            self.sums["skewed"] += sizes.sum(0)

    def rescale(self, prompt: float, response: float) -> None:
        """Makes these the mean tokens of a row."""
        rows = self.sums["all"][0]
        factors = np.array([1, prompt, response]) * rows / np.maximum(self.sums["all"], 1)
        for each in self.sums.values():
            each *= factors

    def describe(self) -> Iterator[str]:
        counts, groups, steps = self.counts, self.counts["groups"], len(self.steps)
        yield (
            f"Counted: {steps:,} step{'s' * (steps > 1)}, {groups:,} groups of {self.largest_group}, "
            f"{self.sums['all'][0]:,.0f} rollouts."
        )
        if counts["ungraded"]:
            yield f"  Left out, for a score that is not a number: {counts['ungraded']:,} groups"
        if counts["prefixed"]:
            yield f"  Left out, as a stock run has none: {counts['prefixed']:,} prefixed groups"
        yield (
            f"  Groups without signal: {(counts['passing'] + counts['failing']) / groups:.1%} "
            f"({counts['failing']:,} all failing, {counts['passing']:,} all passing)"
        )
        buckets = ", ".join(f"{counts[bucket]:,} {bucket.value}" for bucket in Bucket)
        yield f"  Groups that prefix sampling would take: {counts['skewed'] / groups:.1%} ({buckets})"

    def estimate(self) -> Iterator[str]:
        (rows, prompt, response), replay = self.sums["signal"], ReplayConfig()
        pooled = most_rows(replay, rows / len(self.steps))
        size = (BYTES_PER_PROMPT_TOKEN * prompt + BYTES_PER_RESPONSE_TOKEN * response) * pooled / (rows or 1)
        yield f"  Response tokens spent on groups without signal: {1 - response / self.sums['all'][2]:.1%}"
        yield f"  Replay pool at tau_max={replay.tau_max}: {pooled:,.0f} rows, {size / 2**20:,.1f} MiB"
        if replay.max_bytes and size > replay.max_bytes:
            yield f"  It needs ext.replay.max_bytes={int(1.25 * size)}"
