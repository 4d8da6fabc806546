"""Finds the final answer in a value of the answer column."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from verl_ext.io.cells import decoded, has_lost_backslash
from verl_ext.tasks.math.text import canonical_number, last_boxed
from verl_ext.tasks.math_gold import alternatives, any_of

_BOX_START = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BARE_BOX = re.compile(r"\\boxed +([^\s${]+?)\.?(?:[\s$]|\Z)")
_DECORATION = re.compile(r"\\(?:text|mathrm|q?quad|[,;()\[\] ])|[\s${}]")
_JOINT = re.compile(r"(?:,|,?(?:or|and))(?:[\w\\]{1,8}=)?")
_OR_BOX = re.compile(r"\bor\b.{0,20}\\(?:boxed|fbox)", re.DOTALL)
_DISPLAYED = re.compile(r"(?:\$\$|\\[\[(])((?:(?!\$|(?<!\\)\\[\[\]()]).)*)(?:\$\$|\\[\])])", re.DOTALL)
_CONTROLS = {"\t": ("tab", "t"), "\f": ("form feed", "f"), "\b": ("backspace", "b"), "\r": ("carriage return", "r")}
_LABEL = re.compile(r"\A(?:the )?(?:final )?answer(?: is:?|:)\s*", re.IGNORECASE)
_GROUP = re.compile(r"\\begin\{.*\\end\{\w+\*?\}|\{[^{}]*\}", re.DOTALL)
_WORD = re.compile(r"(?<!\S)[A-Za-z][a-z]+(?=[\s,.:]|\Z)")
_PLACEHOLDER = re.compile(r"(?i:#?n/a|nan|null|tbd|todo)|NA|<NA>|#[A-Z/0]+[!?]|#+|[-?\u2013\u2014]+")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DATE = re.compile(rf"\d\d?-{_MONTH}|{_MONTH}-\d\d")
_FRACTIONAL = (float, Decimal)
_TYPED_NUMBER = re.compile(r"[-\u2212\uff0d]?\d[-+\d.\uff0eE\s]*")
_DOUBTFUL = re.compile(r"(?P<comma>-?\d[\d.\s]*,\d+)|(?P<brackets>\(\d[\d.]*\))|(?P<long>-?\d\.\d+E\+1\d)")
_DOUBTS = {
    "comma": "Golds with a comma, which is read as in a thousand or a list, and never as in a decimal",
    "brackets": "Golds in brackets, which are not read as negative",
    "long": "Golds that a spreadsheet may have rounded",
}
_DIGITS = re.compile(r"-?[1-9][0-9]*")


def is_marked(value: Any) -> bool:
    return isinstance(value, str) and ("####" in value or "\\boxed" in value or "\\fbox" in value)


def may_be_aliases(value: Any) -> bool:
    """Of a value with several answers: only a solution that boxes one "and" another says that all are needed."""
    return not is_marked(value) or value.lstrip().startswith(("[", "{")) or bool(_OR_BOX.search(value))


def find_parts(value: Any, column: str, is_worked: bool) -> list[str]:
    """One answer, or the several that a list or a run of boxes holds. ``is_worked`` is for a column of solutions."""
    if type(value) is int or (type(value) is str and _DIGITS.fullmatch(value)):
        return [str(value)]
    text, value = value, decoded(value, column)
    if value is not text and not _holds_answers(value):
        return [text.strip()]  # such as test cases in JSON, for a reward of the user's own
    if isinstance(value, dict):
        if "any_of" in value:  # from a file that was prepared before
            return [any_of(alternatives(value))]
        return find_parts(value.get("ground_truth"), column, is_worked)
    if isinstance(value, list) and value:
        return [part for each in value for part in find_parts(each, column, is_worked)]
    if isinstance(value, _FRACTIONAL) and math.isfinite(value):
        return [canonical_number(format(Decimal(str(value)), "f"))]
    if not isinstance(value, str):
        raise ValueError(f"has {value!r:.80} in {column}, which is neither text nor a number")
    value = value.strip(" \n")  # a control character may be the start of \frac
    if displayed := _DISPLAYED.fullmatch(value):
        value = displayed[1].strip(" \n")
    if not (parts := _marked(value) if is_marked(value) else []) and _is_working(value, is_worked):
        raise ValueError(f"has a worked solution in {column}, with no \\boxed{{}} or #### to mark its answer")
    return [_cleaned(each, column) for each in parts or [value]]


def _holds_answers(value: Any) -> bool:
    if isinstance(value, dict):
        return "ground_truth" in value or "any_of" in value
    return isinstance(value, list) and not any(isinstance(each, dict) for each in value)


def _marked(text: str) -> list[str]:
    """What follows ####, unless that is a Markdown heading in a solution with a box."""
    boxes = _last_boxes(text) or _BARE_BOX.findall(text)[-1:]
    _, mark, tail = text.rpartition("####")
    is_heading = "\n" in tail.strip() or (boxes and re.search("[A-Za-z]{2}", tail))
    return [tail] if mark and not is_heading else boxes


def _last_boxes(text: str) -> list[str]:
    """The last box, and those before it that only a comma, "and" or "or" joins to it."""
    boxes: list[str] = []
    end = len(text)
    for start in reversed(list(_BOX_START.finditer(text))):
        if (box := last_boxed(text[start.start() : end])) is None:
            break
        if boxes and not _JOINT.fullmatch(_DECORATION.sub("", text[start.end() + len(box) : end])):
            break
        boxes.append(box)
        end = start.start()
    return list(dict.fromkeys(reversed(boxes)))


def _is_working(text: str, is_worked: bool) -> bool:
    if " " not in (text := text.strip()) and "\n" not in text:
        return False
    if is_worked:
        return True
    for _ in range(10):  # a line may break anywhere inside a group
        text = _GROUP.sub("", text)
    is_prose = len(_WORD.findall(text)) >= 5
    if "\n" in text:
        return is_prose or bool(re.search(r"(?<![a-z])\n|\n(?![a-z])", text))
    is_sentence = is_prose and text.endswith(".") and "$" not in text and bool(re.search(r"\d", text))
    return is_sentence or " answer is " in _LABEL.sub("", text)


def _cleaned(text: str, column: str) -> str:
    if has_lost_backslash(text):
        control = next(each for each in text if each in _CONTROLS)
        name, letter = _CONTROLS[control]
        raise ValueError(
            f"has a {name} where \\{letter} should stand in {column} ({text.replace(control, f'<{name}>'):.80}), so it "
            f"lost a backslash; write \\\\{letter} in the string that it was made from"
        )
    text = _LABEL.sub("", " ".join(text.split()) if "\n" in text else text.strip())
    if text.count("$") == 2 and text[0] == text[-1] == "$":
        text = text[1:-1].strip()
    if not text:
        raise ValueError(f"has an empty answer in {column}")
    if _PLACEHOLDER.fullmatch(text):
        raise ValueError(f"has {text!r} in {column}, which stands for a missing answer")
    if _DATE.fullmatch(text):
        raise ValueError(f"has {text!r} in {column}, as a spreadsheet rewrites a fraction; format the column as text")
    return _as_plain_number(text, column) if _TYPED_NUMBER.fullmatch(text) else canonical_number(text)


def _as_plain_number(text: str, column: str) -> str:
    """Undoes what a keyboard or a spreadsheet's format does to a number."""
    plain = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if re.fullmatch(r"[\d.]+-", plain):
        raise ValueError(f"has {text!r} in {column}; write a minus sign before its number")
    if re.fullmatch(r"-?\d{1,3}( \d{3})+(\.\d+)?", plain):
        plain = plain.replace(" ", "")
    elif re.fullmatch(r"-?\d(\.\d+)?E[-+]0\d", plain):
        plain = format(Decimal(plain), "f")
    return canonical_number(plain)


def doubt(value: str) -> str | None:
    """What to tell the user of a number whose spelling has another reading."""
    match = _DOUBTFUL.fullmatch(value)
    return _DOUBTS[match.lastgroup] if match and match.lastgroup else None
