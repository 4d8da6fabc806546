"""Finds the problem and the answer in a row of a math dataset."""

import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from verl_ext.tasks.math_text import canonical_number, last_boxed

PROBLEM_COLUMNS = ("problem", "question", "prompt")
ANSWER_COLUMNS = ("answer", "final_answer", "expected_answer", "ground_truth", "reward_model", "solution")
INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."

# DAPO-Math-17k wraps each problem in a request for another answer format.
_DAPO_WRAPPER = re.compile(
    r"\ASolve the following math problem step by step\..*?\n\n|\n\nRemember to put your answer.*\Z"
)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or value != value or (isinstance(value, str) and not value.strip())


def _first(values: Mapping[str, Any], columns: Sequence[str], what: str) -> tuple[str, Any]:
    for column in columns:
        if not _is_blank(values.get(column)):
            return column, values[column]
    if present := [column for column in columns if column in values]:
        raise ValueError(f"has an empty {' and '.join(present)}")
    raise ValueError(f"has no {what} among its columns ({', '.join(values)}); name one with --{what}-column")


def find_problem(values: Mapping[str, Any], column: str | None = None) -> str:
    name, problem = _first(values, [column] if column else PROBLEM_COLUMNS, "problem")
    if isinstance(problem, list):
        turns = [each for each in problem if not (isinstance(each, dict) and each.get("role") == "system")]
        problem = turns[0].get("content") if len(turns) == 1 and isinstance(turns[0], dict) else None
    if not isinstance(problem, str):
        raise ValueError(f"has a {name} that is neither text nor one chat message")
    return _DAPO_WRAPPER.sub("", problem.replace("\r\n", "\n").strip()).removesuffix(INSTRUCTION).strip()


def find_answer(values: Mapping[str, Any], column: str | None = None) -> str:
    name, answer = _first(values, [column] if column else ANSWER_COLUMNS, "answer")
    if isinstance(answer, dict):
        answer = answer.get("ground_truth")
    parts = answer if isinstance(answer, list) else [answer]
    return ", ".join(_one_answer(part, name, is_worked=name == "solution") for part in parts)


def _one_answer(value: Any, column: str, is_worked: bool) -> str:
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool) and math.isfinite(value):
        value = format(Decimal(str(value)), "f")
    if not isinstance(value, str):
        raise ValueError(f"has {value!r} in {column}, which is neither text nor a number")
    if "####" in value and "\n" not in (tail := value.rpartition("####")[2].strip()):
        value = tail
    elif (boxed := last_boxed(value)) is not None:
        value = boxed
    elif "\n" in value.strip() or (is_worked and " " in value.strip()):
        raise ValueError(f"has a worked solution in {column}, with no \\boxed{{}} or #### to mark its answer")
    value = value.strip()
    if value.count("$") == 2 and value[0] == value[-1] == "$":
        value = value[1:-1].strip()
    if not value:
        raise ValueError(f"has an empty answer in {column}")
    return canonical_number(value)
