"""Carries a row's other columns to the reward.

verl joins its training files into one table, and fails if a field has two types, as ``level`` has in MATH and MATH-500.
So every value is stored as text: text as it is, and anything else as JSON.
"""

import json
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from verl_ext.io.cells import decoded, is_blank

# verl or this plugin gives these fields of extra_info a meaning and a type.
_RESERVED = frozenset(
    ("index", "swe", "tools_kwargs", "interaction_kwargs", "need_tools_kwargs", "num_turns", "rollout_reward_scores")
)
_JSON_TYPES = (dict, list, bool, bytes)
_MEDIA = re.compile(r"(?:\w+_)?(?:image|img|picture|figure|diagram|video|audio)s?(?:_?\d+|_(?:url|path|file|name)s?)?")
_NOTHING = re.compile(r'(?i:none|null|nan|false|no|0|"(?:bytes|path)":|[\s\[\]{},"])*')


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        raise TypeError
    return float(value) if isinstance(value, Decimal) else str(value)


def _unseen(what: str, column: str) -> ValueError:
    return ValueError(
        f"has {what} in {column}, which the model would not see; if the problem can be solved without it, "
        f"add --drop-column {column}"
    )


def other_columns(values: Mapping[str, Any], used: Collection[str]) -> dict[str, str]:
    """The fields of the row's own ``extra_info`` come along. A prompt is text, so a picture makes a bad row."""
    items = [(name, value) for name, value in values.items() if name not in used]
    if "extra_info" in values and "extra_info" not in used:
        try:
            inner = decoded(values["extra_info"], "extra_info")
        except ValueError:
            inner = None
        if isinstance(inner, dict):
            items = [*((str(name), each) for name, each in inner.items()), *(i for i in items if i[0] != "extra_info")]
    texts: dict[str, str] = {}
    for name, value in items:
        if is_blank(value):
            continue
        try:
            text = (
                json.dumps(value, ensure_ascii=False, default=_plain) if isinstance(value, _JSON_TYPES) else str(value)
            )
        except TypeError:
            raise _unseen("an image or other binary data", name if name in values else "extra_info") from None
        if _MEDIA.fullmatch(name) and name in values and not _NOTHING.fullmatch(text):
            raise _unseen("an image or other media", name)
        name, text = (each.encode(errors="backslashreplace").decode() for each in (name or "column", text))
        while name in _RESERVED or texts.get(name, text) != text:
            name = f"source_{name}"
        texts[name] = text
    return texts
