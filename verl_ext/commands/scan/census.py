"""Counts over all groups of the dumps."""

from collections import Counter
from collections.abc import Iterator, Sequence

from verl_ext.commands.scan.groups import DumpedGroup
from verl_ext.config import PrefixConfig, ReplayConfig
from verl_ext.core.prefix.buckets import Bucket, classify
from verl_ext.core.replay.pool import most_rows

BYTES_PER_PROMPT_TOKEN, BYTES_PER_RESPONSE_TOKEN = 28, 68


class Census:
    def __init__(self, config: PrefixConfig) -> None:
        self.totals: Counter = Counter()
        self.steps: set[int] = set()
        self._config = config
        self._group_sizes: Counter[int] = Counter()
        self._batch_sizes: Counter[int] = Counter()

    @property
    def group_size(self) -> int:
        return _commonest(self._group_sizes)

    @property
    def batch_size(self) -> int:
        return _commonest(self._batch_sizes)

    def add(self, groups: Sequence[DumpedGroup]) -> None:
        """Those of one step."""
        self.steps.add(groups[0].step)
        self._batch_sizes[len(groups)] += 1
        for group in groups:
            self._add(group)

    def _add(self, group: DumpedGroup) -> None:
        totals = self.totals
        if not group.is_graded:
            totals["ungraded"] += 1
            return
        count, (scores, _, prompts, responses) = group.count, zip(*group.outcomes, strict=True)
        self._group_sizes[count.size] += 1
        totals.update(groups=1, rows=group.rows, prompt=sum(prompts), response=sum(responses))
        totals["prefixed"] += group.is_prefixed
        totals[classify(count, self._config) if count.size >= 4 else None] += 1
        if len(set(scores)) > 1:
            totals["signal rows"] += group.rows
            totals["signal prompt"] += sum(prompts)
            totals["signal response"] += sum(responses)
        else:
            totals["flat passing" if count.passes else "flat failing"] += 1

    def describe(self) -> Iterator[str]:
        totals, groups, steps = self.totals, self.totals["groups"], self._batch_sizes.total()
        yield (
            f"Counted: {steps:,} step{'s' * (steps > 1)}, {groups:,} groups of {self.group_size}, "
            f"{totals['rows']:,} rollouts."
        )
        if totals["ungraded"]:
            yield f"  Left out, for a score that is not a number: {totals['ungraded']:,} groups"
        yield (
            f"  Groups without signal: {(totals['flat passing'] + totals['flat failing']) / groups:.1%} "
            f"({totals['flat failing']:,} all failing, {totals['flat passing']:,} all passing)"
        )
        buckets = ", ".join(f"{totals[bucket]:,} {bucket.value}" for bucket in Bucket)
        skewed = sum(totals[bucket] for bucket in Bucket)
        yield f"  Groups that prefix sampling would take: {skewed / groups:.1%} ({buckets})"

    def estimate(self, scales: tuple[float, float]) -> Iterator[str]:
        """``scales`` correct the counts of prompt and of response tokens."""
        totals, replay = self.totals, ReplayConfig()
        rows = most_rows(replay, totals["signal rows"] / self._batch_sizes.total())
        size = BYTES_PER_PROMPT_TOKEN * scales[0] * totals["signal prompt"]
        size += BYTES_PER_RESPONSE_TOKEN * scales[1] * totals["signal response"]
        size *= rows / (totals["signal rows"] or 1)
        wasted = 1 - totals["signal response"] / totals["response"]
        yield f"  Response tokens spent on groups without signal: {wasted:.1%}"
        yield f"  Replay pool at tau_max={replay.tau_max}: {rows:,.0f} rows, {size / 2**20:,.1f} MiB" + (
            f". It needs ext.replay.max_bytes={int(1.25 * size)}"
            if replay.max_bytes and size > replay.max_bytes
            else ""
        )


def _commonest(sizes: Counter[int]) -> int:
    """The larger, of two that are as common: a cut or a crash only makes things smaller."""
    return max(sizes, key=lambda size: (sizes[size], size))
