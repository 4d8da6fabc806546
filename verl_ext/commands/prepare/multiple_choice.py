"""Multiple choice: the choices go into the prompt under letters, and the gold becomes a letter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from verl_ext.io.cells import decoded, is_blank
from verl_ext.tasks.math.text import canonical_number
from verl_ext.tasks.math_gold import all_of

_LIST_COLUMNS = ("choices", "options")
_PREFIXES = ("", "option_", "choice_")
_COLUMNS = frozenset((*_LIST_COLUMNS, *(f"{prefix}a" for prefix in _PREFIXES)))
_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_LABEL = re.compile(r"(?<!\S)\(?([A-Za-z]) ?[).:]\s*")


@dataclass(frozen=True)
class Choices:
    columns: list[str]
    texts: list[str]
    labels: list[str]
    """The source's own names for them, if it has any."""

    def are_in(self, problem: str) -> bool:
        return all(text in problem for text in self.texts) and _in_order(problem, len(self.texts))

    def __str__(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False))

    def letter(self, gold: str, numbering: str | None) -> str:
        """A small number could be a position counted from 0 or from 1, or a choice's text, so the user must say."""
        letters = list(ascii_uppercase[: len(self.texts)])
        texts = [canonical_number(each.strip("$ ")) for each in self.texts]
        if numbering == "text":
            names = texts
        elif gold in self.labels:
            names = self.labels
        elif (match := _LETTER.fullmatch(gold)) and match[1].upper() in letters:
            return match[1].upper()
        elif gold not in texts and (several := re.sub("[, ]", "", gold)) and set(several) <= set(letters):
            return all_of(several)
        elif gold not in texts and (match := _LABEL.match(gold)) and gold[match.end() :] in self.texts:
            names, gold = self.texts, gold[match.end() :]
        elif gold.isdecimal() and numbering:
            names = [str(index + (numbering == "from-1")) for index in range(len(texts))]
        elif gold in map(str, range(len(texts) + 1)):
            raise ValueError(
                f"has choices and the answer {gold}; say what that means with --choice-numbers from-0 (as in MMLU), "
                "from-1 or text"
            )
        else:
            names = texts
        if names.count(gold) != 1:
            raise ValueError(
                f"has the answer {gold!r:.80}, which names {names.count(gold)} of the choices in "
                f"{', '.join(self.columns)} (if those are not choices, leave them out with --drop-column)"
            )
        return letters[names.index(gold)]


def _in_order(text: str, count: int) -> bool:
    letters = iter(re.findall(r"(?<![A-Za-z])[A-Z](?=[).:}])", text))
    return all(letter in letters for letter in ascii_uppercase[:count])


def find_choices(values: Mapping[str, Any], has_letter_gold: bool) -> Choices | None:
    """Columns a, b and c are choices only beside a gold that is a letter: they could be a problem's parameters."""
    if _COLUMNS.isdisjoint(values):
        return None
    for column in _LIST_COLUMNS:
        if not is_blank(values.get(column)):
            return _from_value(decoded(values[column], column), column)
    for prefix in _PREFIXES[not has_letter_gold :]:
        names = [f"{prefix}{letter}" for letter in ascii_uppercase.lower()]
        count = next((index for index, name in enumerate(names) if is_blank(values.get(name))), len(names))
        if count > 1:
            return Choices(names[:count], [str(values[name]).strip() for name in names[:count]], [])
    return None


def _from_value(value: Any, column: str) -> Choices:
    labels: Any = []
    if isinstance(value, dict):  # ARC has two lists
        labels, value = (value.get("label", []), value["text"]) if "text" in value else (list(value), [*value.values()])
        if isinstance(value, list) and None in value:  # parquet gives every row the keys of the longest
            labels, value = labels[: value.index(None)], value[: value.index(None)]
    elif isinstance(value, str):
        value = _split(value)
    is_plain = isinstance(value, list) and not any(isinstance(each, dict | list | None) for each in value)
    if not is_plain or not 2 <= len(value) <= len(ascii_uppercase) or not isinstance(labels, list):
        raise ValueError(
            f"has {column} that are neither a list of 2 to 26 texts nor of the form 'A) one B) two'; if they are not "
            f"the problem's choices, add --drop-column {column}"
        )
    texts = [str(each).strip() for each in value]
    own = [_LABEL.match(each) for each in texts]
    if "".join(each[1].upper() if each else " " for each in own) == ascii_uppercase[: len(texts)]:
        texts = [text[each.end() :] for text, each in zip(texts, own, strict=True) if each]
    return Choices([column], texts, [str(each) for each in labels[: len(texts)]])


def _split(text: str) -> list[str]:
    """At labels that follow the alphabet. Empty if the text doesn't start with one, or is a list of numbers."""
    if re.fullmatch(r"\[[-\d., ]+\]", text := text.strip()):
        return text[1:-1].split(",")
    labels: list[re.Match[str]] = []
    for label in _LABEL.finditer(text):
        if label[1].upper() == ascii_uppercase[len(labels) : len(labels) + 1]:
            labels.append(label)
    if not labels or labels[0].start():
        return []
    ends = [*(label.start() for label in labels[1:]), len(text)]
    return [text[label.end() : end].strip(" ,;\n") for label, end in zip(labels, ends, strict=True)]
