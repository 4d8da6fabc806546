"""Reads one value of a row, which a spreadsheet or a CSV export may have turned into text."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

_STRUCTURE = re.compile(r"""\s*(?:\[\s*(?:\{\s*)?["'].*\]|\{\s*["'].*\})\s*""", re.DOTALL)
_NUMPY_LIST = re.compile(r"""\[(?:'[^']*'|"[^"]*")\s+["']""")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value != value


def first_filled(values: Mapping[str, Any], columns: Sequence[str], what: str) -> str:
    for column in columns:
        if column in values and not is_blank(values[column]):
            return column
    if present := [column for column in columns if column in values]:
        raise ValueError(f"has an empty {' and '.join(present)}")
    raise ValueError(f"has no {what} among its columns ({', '.join(values)}); name one with --{what}-column")


def decoded(value: Any, column: str) -> Any:
    """The list or object that ``value`` spells in JSON or Python, if it has quoted text. "[1, 2]" is an interval."""
    if not isinstance(value, str) or not _STRUCTURE.fullmatch(value):
        return value
    if _NUMPY_LIST.match(value):  # Python would join its items into one
        raise ValueError(f"has a list without commas in {column}; export the column as JSON")
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of LaTeX's backslashes
                return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ValueError(f"has a list or an object in {column} that is neither JSON nor Python")


def has_lost_backslash(text: str) -> bool:
    """Whether a parser took the start of \\frac, \\boxed or \\times for a control character."""
    if "\f" in text or "\b" in text:
        return True
    return ("\t" in text or "\r" in text) and bool(re.search(r"\t(?:imes|ext|heta|frac)\b|\right\b", text))
