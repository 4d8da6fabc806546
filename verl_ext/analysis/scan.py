"""``verl-ext scan``: what the methods would find in a stock run's rollouts, and what a step would then cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from verl_ext.analysis import dumps
from verl_ext.analysis.forecast.census import Census
from verl_ext.analysis.forecast.groups import CHARACTERS_PER_TOKEN, DumpedGroup, Outcome, read_steps, token_counter
from verl_ext.analysis.forecast.options import SHARES, STOCK, Forecast, options
from verl_ext.analysis.forecast.play import PromptSample, Usage, play
from verl_ext.analysis.forecast.stock_log import StockLog
from verl_ext.analysis.terminal import format_table, printable
from verl_ext.config import PrefixConfig
from verl_ext.core.economy.price import Tokens
from verl_ext.errors import ExtError

_CANNOT_KNOW = (
    "This can't know how many steps a choice needs, which decides whether it pays. Signal a second is only a guide: it "
    "leaves out what replay teaches, and the noise that thinning adds. Train both, and compare with verl-ext report."
)


@dataclass(frozen=True)
class Scan:
    counts: list[str]
    forecast: Forecast | None
    advice: list[str]


def scan(folder: Path, config: PrefixConfig, tokenizer: str | None, log: Path | None = None) -> str:
    found = read_and_forecast(folder, config, tokenizer, log)
    table = [format_table(found.forecast.table())] if found.forecast else []
    return "\n".join([*map(printable, found.counts), *table, *map(printable, found.advice)])


def read_and_forecast(folder: Path, config: PrefixConfig, tokenizer: str | None, log: Path | None = None) -> Scan:
    files, notes = dumps.dump_files(folder), list[str]()
    stock_log, count_tokens = StockLog(log, notes) if log else None, token_counter(tokenizer)
    census, sample, cut_off = Census(config), PromptSample(), dict[Path, int]()
    for path in tqdm(files, unit=" steps", delay=2, mininterval=1, leave=False):
        for groups in read_steps(dumps.read_dump(path, config, cut_off), count_tokens):
            census.add(groups)
            for group in groups:
                if group.is_graded and not group.is_prefixed:
                    sample.add(group)
    totals = census.totals
    if not totals["groups"]:
        raise ExtError(f"{folder} holds no graded rollouts.")
    notes += dumps.describe_cuts(cut_off)
    if totals["prefixed"]:
        notes.append(f"This is not a stock run: the forecast leaves out its {totals['prefixed']:,} prefixed groups.")

    method = "tokenizing the text again" if tokenizer else f"{CHARACTERS_PER_TOKEN} characters a token"
    scales = 1.0, 1.0
    if stock_log and (lengths := stock_log.mean_lengths(census.steps)):
        method = "the log's mean lengths"
        scales = lengths[0] * totals["rows"] / (totals["prompt"] or 1), lengths[1] * totals["rows"] / totals["response"]
    counts = [*census.describe(), f"Estimated, for this policy, with tokens counted by {method}:"]
    counts += census.estimate(scales)
    if not (totals["signal rows"] and sample.groups):
        return Scan(counts, None, ["No group has signal, so neither method has anything to work with.", *notes])
    usages = dict(_usages([_scaled(group, scales) for group in sample.groups], census, scales))
    forecast = Forecast(usages, stock_log.timing if stock_log else None)
    return Scan(counts, forecast, [*_advice(forecast, config), *notes])


def _scaled(group: DumpedGroup, scales: tuple[float, float]) -> DumpedGroup:
    outcomes = [
        Outcome(score, passed, round(scales[0] * prompt), max(round(scales[1] * response), 1))
        for score, passed, prompt, response in group.outcomes
    ]
    return replace(group, outcomes=outcomes)


def _usages(groups: list[DumpedGroup], census: Census, scales: tuple[float, float]) -> Iterator[tuple[str, Usage]]:
    """The sample gives each choice's ratio to stock, and all of the dumps give stock's own tokens."""
    found = {option: play(groups, ext, census.batch_size, census.group_size) for option, ext in options()}
    prompt, response = (
        scale * census.totals[part] / census.totals["groups"] * census.batch_size
        for scale, part in zip(scales, ("prompt", "response"), strict=True)
    )
    stock = Tokens(response, prompt + response, prompt + response)
    for option, usage in found.items():
        counts = zip(usage.tokens, found[STOCK].tokens, stock, strict=True)
        yield option, Usage(Tokens(*(own / sampled * whole for own, sampled, whole in counts)), usage.signal)


def _advice(forecast: Forecast, config: PrefixConfig) -> Iterator[str]:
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
    best = forecast.best()
    if best == STOCK:
        yield f"To try: {STOCK}. No choice gives clearly more signal a second than stock verl."
        return
    is_default = config.success_threshold == PrefixConfig().success_threshold
    yield f"To try: {best}" + f" ext.prefix.success_threshold={config.success_threshold}" * (not is_default)
