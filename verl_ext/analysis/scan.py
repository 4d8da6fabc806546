"""``verl-ext scan``: what the methods would find in the rollouts that a stock run dumped."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tqdm import tqdm

from verl_ext.analysis.files import natural_order
from verl_ext.config import PrefixConfig, ReplayConfig
from verl_ext.core.prefix.buckets import Bucket, classify
from verl_ext.core.signal import PassCount, has_passed
from verl_ext.core.update.pool import most_rows
from verl_ext.core.update.thinning import thin
from verl_ext.data.readers import json_lines
from verl_ext.errors import ExtError

CHARACTERS_PER_TOKEN = 3.5
BYTES_PER_PROMPT_TOKEN, BYTES_PER_RESPONSE_TOKEN = 28, 68
_RNG = np.random.default_rng(0)


@dataclass
class _Group:
    scores: dict[str, float] = field(default_factory=dict)
    passed: dict[str, bool | None] = field(default_factory=dict)
    rows: int = 0
    prompt_tokens: int = 0
    response_tokens: int = 0


def scan(folder: Path, config: PrefixConfig, tokenizer: str | None) -> str:
    files = sorted(folder.glob("*.jsonl"), key=natural_order) if folder.is_dir() else [folder]
    if not files or not folder.exists():
        raise ExtError(
            f"{folder} holds no .jsonl dumps. Train with trainer.rollout_data_dir set, and name that folder."
        )
    count_tokens = _token_counter(tokenizer)
    totals: Counter = Counter()
    sizes: Counter[int] = Counter()
    notes: list[str] = []
    with tqdm(unit=" rollouts", delay=2, mininterval=1, leave=False) as progress:
        for path in files:
            for groups in _steps(path, config, count_tokens, notes, progress.update):
                totals["steps"] += 1
                for group in groups:
                    _tally(group, config, totals, sizes)
    if not totals["groups"]:
        raise ExtError(f"{folder} holds no graded rollouts.")
    return "\n".join([*_summary(totals, sizes.most_common(1)[0][0], tokenizer is not None, config), *notes])


def _token_counter(name: str | None) -> Callable[[str], int]:
    if name is None:
        return lambda text: math.ceil(len(text) / CHARACTERS_PER_TOKEN)
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ExtError(f"Can't load --tokenizer {name}: {error}") from None
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def _steps(
    path: Path, config: PrefixConfig, count_tokens: Callable[[str], int], notes: list[str], tick: Callable[[], object]
) -> Iterator[list[_Group]]:
    """The groups of each step in one file. Only their totals are kept, never their text."""
    groups: dict[object, _Group] = defaultdict(_Group)
    step, unreadable = None, None
    for row in json_lines(path):
        if unreadable:
            raise ExtError(f"{path}, {unreadable.where}: {unreadable.problem}.")
        if row.problem:
            unreadable = row  # forgiven if it is the last line
            continue
        values = row.values
        if values.get("step") != step and groups:
            yield list(groups.values())
            groups.clear()
        step = values.get("step")
        try:
            uid, *numbers = str(values["uid"]).split("_") if "uid" in values else [hash(values["input"])]
            if str(uid).startswith("pad"):
                continue
            group, score = groups[uid], math.nan if values["score"] is None else float(values["score"])
            episode = str(numbers[0] if numbers else group.rows)
            group.scores[episode] = score
            group.passed[episode] = has_passed(score, values.get(config.success_key or ""), config.success_threshold)
            group.prompt_tokens += count_tokens(values["input"])
            group.response_tokens += count_tokens(values["output"])
            group.rows += 1
        except (KeyError, TypeError, ValueError) as error:
            raise ExtError(
                f"{path}, {row.where}: a dump needs input, output and a numeric score ({error!r})."
            ) from None
        tick()
    if unreadable:
        notes.append(f"{path} is cut off at {unreadable.where}, so its last step is left out.")
    elif groups:
        yield list(groups.values())


def _tally(group: _Group, config: PrefixConfig, totals: Counter, sizes: Counter[int]) -> None:
    if None in group.passed.values():
        totals["ungraded"] += 1
        return
    count = PassCount(sum(map(bool, group.passed.values())), len(group.passed))
    sizes[count.size] += 1
    totals.update(groups=1, rows=group.rows, tokens=group.response_tokens)
    totals[classify(count, config) if count.size >= 4 else None] += 1
    if len(set(group.scores.values())) > 1:
        kept = np.count_nonzero(thin(list(group.scores.values()), 1, _RNG))
        totals["thinned rows"] += round(group.rows * kept / count.size)
        totals["signal rows"] += group.rows
        totals["signal bytes"] += BYTES_PER_PROMPT_TOKEN * group.prompt_tokens
        totals["signal bytes"] += BYTES_PER_RESPONSE_TOKEN * group.response_tokens
    else:
        totals.update({"flat passing" if count.passes else "flat failing": 1, "flat tokens": group.response_tokens})


def _summary(totals: Counter, group_size: int, has_tokenizer: bool, config: PrefixConfig) -> Iterator[str]:
    steps, groups, replay = totals["steps"], totals["groups"], ReplayConfig()
    flat = totals["flat passing"] + totals["flat failing"]
    flat_share = totals["flat tokens"] / (totals["tokens"] or 1)
    skewed = sum(totals[bucket] for bucket in Bucket)
    hard = sum(totals[bucket] for bucket in Bucket if bucket.is_hard)
    rows = most_rows(replay, totals["signal rows"] / steps)
    size = rows * totals["signal bytes"] / (totals["signal rows"] or 1)
    method = "tokenizing the text again" if has_tokenizer else f"{CHARACTERS_PER_TOKEN} characters a token"

    yield f"Counted: {steps:,} steps, {groups:,} groups of {group_size}, {totals['rows']:,} rollouts."
    if totals["ungraded"]:
        yield f"  Left out, for a score that is not a number: {totals['ungraded']:,} groups"
    yield (
        f"  Groups without signal: {flat / groups:.1%} "
        f"({totals['flat failing']:,} all failing, {totals['flat passing']:,} all passing)"
    )
    buckets = ", ".join(f"{totals[bucket]:,} {bucket.value}" for bucket in Bucket)
    yield f"  Groups that prefix sampling would take: {skewed / groups:.1%} ({buckets})"
    yield f"Estimated, for this policy, with tokens counted by {method}:"
    yield f"  Response tokens spent on groups without signal: {flat_share:.1%}"
    yield f"  Rows left to train on, without those groups and thinned: {totals['thinned rows'] / totals['rows']:.1%}"
    # Jobs take the place of dataset prompts, and make no jobs themselves.
    yield f"  Prompts of a batch that would be prefixed: {min(skewed / (groups + skewed), config.max_share):.1%}"
    yield f"  Replay pool at tau_max={replay.tau_max}: {rows:,.0f} rows, {size / 2**20:,.1f} MiB"
    if not totals["signal rows"]:
        yield "No group has signal, so neither method has anything to work with."
        return
    yield "Overrides to start from: +ext=none ext.skip_zero_advantage=true ext.majority_ratio=1"
    overrides = ["+ext=both" if skewed >= 0.05 * groups else "+ext=replay"]
    overrides += ["ext.prefix.sides=hard"] * (overrides == ["+ext=both"] and hard >= 0.9 * skewed)
    overrides += ["ext.skip_zero_advantage=true"] * (flat_share >= 0.2)
    overrides += [f"ext.replay.max_bytes={int(1.25 * size)}"] * (size > (replay.max_bytes or math.inf))
    if config.success_threshold != PrefixConfig().success_threshold:
        overrides.append(f"ext.prefix.success_threshold={config.success_threshold}")
    yield f"To try the papers' methods: {' '.join(overrides)}"
