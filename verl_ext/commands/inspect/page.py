"""Writes the page. Texts travel compressed, and the browser unpacks each one when it is opened."""

import base64
import hashlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from verl_ext.commands.inspect.gather import Gathered, Wanted, gather, outcome
from verl_ext.commands.inspect.sample import KeptGroup, KeptRow, Text, pack
from verl_ext.config import PrefixConfig
from verl_ext.errors import ExtError
from verl_ext.io import dumps
from verl_ext.io.files import check_page_name, write_text

MEGABYTES = 20
_TITLE_CHARACTERS = 200


def write_inspection(
    path: Path, out: Path, wanted: Wanted, config: PrefixConfig, megabytes: float = MEGABYTES
) -> list[str]:
    """Returns what the page says of its own contents."""
    check_page_name(out)
    found = gather(path, wanted, megabytes * 1e6, config)
    if not found.sample.groups:
        raise ExtError(f"{path} holds no rollouts{' that --steps and --prompt select' * (wanted != Wanted())}.")
    notes = list(_notes(found, wanted, megabytes))
    texts = _Texts()
    index = _index(found, texts) | {"source": path.resolve().name, "notes": notes}
    write_text(out, _html(index, texts.pieces))
    return notes


def _notes(found: Gathered, wanted: Wanted, megabytes: float) -> Iterator[str]:
    groups, rows = (sum(each[name] for each in found.totals.values()) for name in ("groups", "rows"))
    kept = found.sample.groups.values()
    steps = f"{len(found.totals):,} step{'s' * (len(found.totals) != 1)}"
    if len(kept) == groups:
        yield f"The page has all {groups:,} groups of {steps}, with {rows:,} rollouts."
    else:
        yield (
            f"The page has {len(kept):,} of the {groups:,} groups of {steps}, and leaves out "
            f"{rows - sum(len(group.rows) for group in kept):,} of {rows:,} rollouts. A step's totals count them all."
        )
    if wanted.steps:
        yield "Steps outside --steps are left out, but for the parents of prefixed groups."
    if not found.sample.is_whole:
        yield (
            f"To stay near {megabytes:g} MB it keeps a random sample of the prompts, each with its groups from every "
            "step. See others with --steps or --prompt, or raise --megabytes."
        )
    if not found.has_ext:
        yield "These dumps have no ext field, so they don't say which rollouts had a prefix or were left out."
    yield from dumps.describe_cuts(found.cut_off)


class _Texts:
    """One long string of base64, and places in it."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._length = 0

    def place(self, text: Text) -> list[int]:
        self.pieces.append(base64.b64encode(text.packed).decode())
        start, self._length = self._length, self._length + len(self.pieces[-1])
        return [start, self._length, text.input_bytes, text.prefix_bytes]


def _index(found: Gathered, texts: _Texts) -> dict[str, Any]:
    groups = sorted(found.sample.groups.values(), key=lambda group: group.step)
    firsts = {group.prompt: group for group in groups}
    numbers = {prompt: number for number, prompt in enumerate(firsts)}
    titles = _titles([group.input for group in firsts.values()])
    prompts = [
        {"title": title, "text": texts.place(pack("", "", group.input)), "truth": _truth(group.truth)}
        for title, group in zip(titles, firsts.values(), strict=True)
    ]
    return {
        "hasReplays": found.replays is not None,
        "hasExt": found.has_ext,
        "steps": [{"step": step, **totals} for step, totals in sorted(found.totals.items())],
        "prompts": prompts,
        "groups": [_group(group, numbers[group.prompt], found, texts) for group in groups],
    }


def _group(group: KeptGroup, prompt: int, found: Gathered, texts: _Texts) -> dict[str, Any]:
    def row(each: KeptRow) -> dict[str, Any]:
        fields = {
            "uid": each.uid,
            "episode": each.episode,
            "score": _number(each.score),
            "passed": each.passed,
            **{name: _number(each.ext.get(name)) for name in ("weight", "advantage", "prefix_tokens", "tokens")},
            "replays": [[one.step, one.weight] for one in (found.replays or {}).get(each.uid or "", ())] or None,
            "text": texts.place(each.text),
        }
        return {name: value for name, value in fields.items() if value is not None}

    ext = group.rows[0].ext
    return {
        "step": group.step,
        "uid": group.uid,
        "prompt": prompt,
        "outcome": outcome(each.passed for each in group.rows),
        **{name: str(ext[name]) for name in ("bucket", "parent") if ext.get(name)},
        "rows": list(map(row, group.rows)),
    }


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _truth(value: Any) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 10 * _TITLE_CHARACTERS else f"{text[: 10 * _TITLE_CHARACTERS]}…"


def _titles(inputs: Sequence[str]) -> list[str]:
    """Without the lines that all prompts begin and end with, which are their template's."""
    start = end = 0
    if len(set(inputs)) > 1:
        start, end = _shared_lines(inputs), _shared_lines([each[: -_TITLE_CHARACTERS - 1 : -1] for each in inputs])
    return [" ".join(each[start : len(each) - end][:_TITLE_CHARACTERS].split()) for each in inputs]


def _shared_lines(texts: Sequence[str]) -> int:
    """Their length."""
    return os.path.commonprefix(texts).rfind("\n") + 1  # noqa: RUF071


def _html(index: dict[str, Any], texts: Sequence[str]) -> Iterator[str]:
    body, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    yield '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{policy}"><title>verl-ext inspect</title>'
    yield f'<style>{style}</style>{body}<script id="index" type="application/json">'
    yield json.dumps(index, separators=(",", ":")).replace("<", "\\u003c")  # so no text can end the element
    yield '</script><script id="texts" type="text/plain">'
    yield from texts
    yield f"</script><script>{script}</script></html>"
