"""Finds the problem and the answer in a row of a math dataset."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from verl_ext.commands.prepare import golds
from verl_ext.commands.prepare.instructions import without_known_wrappers, without_request
from verl_ext.commands.prepare.multiple_choice import Choices, find_choices
from verl_ext.io.cells import decoded, first_filled, is_blank

PROBLEM_COLUMNS = ("problem", "question", "prompt", "messages", "conversations")
ANSWER_COLUMNS = ("answer", "final_answer", "expected_answer", "ground_truth", "reward_model", "solution", "answerkey")
STORY_COLUMNS = ("body", "story", "context", "passage")
SYSTEM_COLUMNS = ("system", "system_prompt")
_BESIDE = frozenset((*STORY_COLUMNS, *SYSTEM_COLUMNS))
_CHAT = re.compile(r"""\[\s*\{\s*["'](?:role|content|from|value)["']""")
_ROLES = {"human": "user", "gpt": "assistant"}
_TOTAL = re.compile(r"(?:grand |sub)?(?:totals?|sum):?", re.IGNORECASE)


@dataclass(slots=True)
class Question:
    text: str
    """The last turn of the user, with its story and choices."""
    earlier: list[dict[str, str]]
    """The system message and any other turns before it."""
    columns: list[str]
    """Those that all this came from."""
    choices: Choices | None = None
    reply: str | None = None
    """What the assistant says after it, which the model must not see."""
    lost_request: bool = False


def find_question(values: Mapping[str, Any], column: str | None = None, keep_request: bool = False) -> Question:
    name = first_filled(values, [column] if column else PROBLEM_COLUMNS, "problem")
    value = values[name]
    if isinstance(value, str) and _CHAT.match(value):
        value = decoded(value, name)
    question = Question(value, [], [name]) if isinstance(value, str) else _from_chat(value, name)
    whole = question.text.strip()
    whole = whole.replace("\r\n", "\n") if "\r" in whole else whole
    text = without_known_wrappers(whole)
    text = text if keep_request else without_request(text)
    if not text:
        raise ValueError(f"has no problem in {name}")
    if _TOTAL.fullmatch(text):
        raise ValueError(f"has {text!r} in {name}, so it is a spreadsheet's total and not a problem")
    question.text, question.lost_request = text, text != whole
    if not _BESIDE.isdisjoint(values):
        _add_story_and_system(question, values)
    gold = values.get("answer")
    if choices := find_choices(values, isinstance(gold, str) and len(gold := gold.strip()) == 1 and gold.isalpha()):
        question.choices = choices
        question.columns += choices.columns
        question.text += "" if choices.are_in(question.text) else f"\n\n{choices}"
    return question


def _add_story_and_system(question: Question, values: Mapping[str, Any]) -> None:
    for name in (*reversed(STORY_COLUMNS), *SYSTEM_COLUMNS):
        if name in question.columns or not isinstance(text := values.get(name), str) or is_blank(text):
            continue
        text = text.replace("\r\n", "\n").strip()
        if name in STORY_COLUMNS:
            if "".join(text.split()) not in "".join(question.text.split()):
                question.text = f"{text}\n\n{question.text}"
        elif any(each["role"] == "system" for each in question.earlier):
            continue
        else:
            question.earlier.insert(0, {"role": "system", "content": text})
        question.columns.append(name)


def _from_chat(chat: Any, column: str) -> Question:
    if not isinstance(chat, list) or not all(isinstance(each, dict) for each in chat):
        raise ValueError(f"has a {column} that is neither text nor a list of chat messages")
    turns = []
    for message in chat:  # ShareGPT's names are "from" and "value"
        role = str(message.get("role") or message.get("from") or "user").lower()
        turns.append({"role": _ROLES.get(role, role), "content": _content(message, column)})
    if not (asked := [index for index, turn in enumerate(turns) if turn["role"] == "user"]):
        raise ValueError(f"has no message of the user in {column}")
    earlier, later = turns[: asked[-1]], turns[asked[-1] + 1 :]
    earlier = [each for each in later if each["role"] == "system"] + earlier
    reply = "\n\n".join(each["content"] for each in later if each["role"] != "system")
    return Question(turns[asked[-1]]["content"], earlier, [column], reply=reply or None)


def _content(message: Mapping[str, Any], column: str) -> str:
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in content]
        content = "\n".join(texts) if all(isinstance(each, str) for each in texts) else None
    if not isinstance(content, str):
        raise ValueError(f"has a message in {column} whose content is not all text")
    return content


def find_answer_parts(values: Mapping[str, Any], column: str | None = None) -> tuple[str, list[str]]:
    """The answer's column, and the one or several answers in it."""
    name = first_filled(values, [column] if column else ANSWER_COLUMNS, "answer")
    return name, golds.find_parts(values[name], name, is_worked=name in ("solution", "reply"))
