"""``verl-ext scan``: what the methods would find in a stock run's rollouts, and what a step would then cost."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from verl_ext.commands.scan.census import Census
from verl_ext.commands.scan.groups import (
    CHARACTERS_PER_TOKEN,
    DumpedGroup,
    Outcome,
    TokenCounter,
    read_steps,
    token_counter,
)
from verl_ext.commands.scan.memory import MemoryBuilder
from verl_ext.commands.scan.options import SHARES, STOCK, Forecast, auto_at, options
from verl_ext.commands.scan.play import PromptSample, Usage, play
from verl_ext.commands.scan.stock_log import StockLog
from verl_ext.config import PrefixConfig
from verl_ext.core.auto import Auto
from verl_ext.core.price import Tokens
from verl_ext.errors import ExtError
from verl_ext.io import dumps
from verl_ext.io.terminal import format_table, printable
from verl_ext.overrides import quote

_CANNOT_KNOW = (
    "This can't know how many steps a choice needs, which decides whether it pays. Signal a second is only a guide: it "
    "leaves out what replay teaches, and the noise that thinning adds. Train both, and compare with verl-ext report."
)


@dataclass(frozen=True)
class MemoryFile:
    out: Path
    train_files: Sequence[Path]
    prompt_column: str = "prompt"


@dataclass(frozen=True)
class Scan:
    counts: list[str]
    forecast: Forecast | None
    advice: list[str]

    def __str__(self) -> str:
        table = [format_table(self.forecast.table())] if self.forecast else []
        return "\n".join([*map(printable, self.counts), *table, *map(printable, self.advice)])


def scan(
    folder: Path, config: PrefixConfig, tokenizer: str | None, log: Path | None = None, memory: MemoryFile | None = None
) -> Scan:
    files, notes = dumps.dump_files(folder), list[str]()
    builder = MemoryBuilder(memory.out, memory.train_files, memory.prompt_column, files) if memory else None
    stock_log = StockLog(log, notes) if log else None
    census, sample = _read(files, config, token_counter(tokenizer), builder, notes)
    totals = census.totals
    if not totals["groups"]:
        raise ExtError(f"{folder} holds no graded rollouts.")
    method = "tokenizing the text again" if tokenizer else f"{CHARACTERS_PER_TOKEN} characters a token"
    scales = 1.0, 1.0
    if stock_log and (lengths := stock_log.mean_lengths(census.steps)):
        method = "the log's mean lengths"
        scales = lengths[0] * totals["rows"] / (totals["prompt"] or 1), lengths[1] * totals["rows"] / totals["response"]
    counts = [*census.describe(), f"Estimated, for this policy, with tokens counted by {method}:"]
    counts += census.estimate(scales)
    notes += builder.write(scales[1]) if builder else ()
    if census.group_size == 1:
        cause = "the run has rollout.n=1, or these are validation dumps"
        return Scan(counts, None, [*notes, f"Each group has one rollout, so there is nothing to forecast: {cause}."])
    if not (totals["signal rows"] and sample.groups):
        return Scan(counts, None, [*notes, "No group has signal, so neither method has anything to work with."])
    timing = stock_log.timing if stock_log else None
    groups = [_scaled(group, scales) for group in sample.groups]
    forecast = Forecast(dict(_usages(groups, census, scales, timing.generation_share if timing else None)), timing)
    keys = [f"ext.prompts.memory={_value(memory.out.absolute())}"] if memory else []
    if config.success_threshold != PrefixConfig().success_threshold:
        keys.append(f"ext.prefix.success_threshold={config.success_threshold}")
    return Scan(counts, forecast, [*notes, *_advice(forecast, keys)])


def _value(path: Path) -> str:
    """For Hydra, with quotes only where it needs them."""
    return str(path) if re.fullmatch(r"[\w/.-]+", str(path), re.ASCII) else quote(path)


def _read(
    files: Sequence[Path], config: PrefixConfig, count: TokenCounter, builder: MemoryBuilder | None, notes: list[str]
) -> tuple[Census, PromptSample]:
    census, sample, cut_off = Census(config), PromptSample(), dict[Path, int]()
    for path in tqdm(files, unit=" steps", delay=2, mininterval=1, leave=False):
        for groups in read_steps(dumps.read_dump(path, config, cut_off), count, builder.meet if builder else None):
            census.add(groups)
            if builder:
                builder.observe(groups)
            for group in groups:
                if group.is_graded and not group.is_prefixed:
                    sample.add(group)
    notes += dumps.describe_cuts(cut_off)
    if prefixed := census.totals["prefixed"]:
        notes.append(f"This is not a stock run: the forecast leaves out its {prefixed:,} prefixed groups.")
    return census, sample


def _scaled(group: DumpedGroup, scales: tuple[float, float]) -> DumpedGroup:
    outcomes = [
        Outcome(score, passed, round(scales[0] * prompt), max(round(scales[1] * response), 1))
        for score, passed, prompt, response in group.outcomes
    ]
    return replace(group, outcomes=outcomes)


def _usages(
    groups: list[DumpedGroup], census: Census, scales: tuple[float, float], share: float | None
) -> Iterator[tuple[str, Usage]]:
    """The sample gives each choice's ratio to stock, and all of the dumps give stock's own tokens."""
    found = {option: play(groups, ext, census.batch_size, census.group_size) for option, ext in options(share)}
    prompt, response = (
        scale * census.totals[part] / census.totals["groups"] * census.batch_size
        for scale, part in zip(scales, ("prompt", "response"), strict=True)
    )
    stock = Tokens(response, prompt + response, prompt + response)
    for option, usage in found.items():
        counts = zip(usage.tokens, found[STOCK].tokens, stock, strict=True)
        yield option, Usage(Tokens(*(own / sampled * whole for own, sampled, whole in counts)), usage.signal)


def _advice(forecast: Forecast, keys: Sequence[str]) -> Iterator[str]:
    """The choice among the methods is auto's, whose rules rest on measured learning and not on signal alone."""
    if timing := forecast.timing:
        yield (
            f"A stock step has {timing.generation:,.1f} s of generation, {timing.training:,.1f} s of log-probs and "
            f"update, and {timing.other:,.1f} s that no choice changes. Time and signal are relative to it."
        )
    else:
        yield (
            "Time is relative to a stock step of which generation takes that share, and signal is reckoned at "
            f"{SHARES[1]:.0%}. Give the run's --log for your own share, and for seconds."
        )
    yield _CANNOT_KNOW
    option = "+ext=auto"
    if timing:
        option, ext = auto_at(timing.generation_share)
        yield f"With these timings, {Auto(ext).explain()}"
    yield f"To try: {shlex.join([*option.split(), *keys])}"
