"""Finds the answer that a response commits to. It knows some English and Chinese, and no mathematics.

Answers that a response offers side by side come back as one list, which a gold with a single part then rejects.
"""

import re
from typing import NamedTuple

from verl_ext.tasks.math.text import CHINESE, FULL_WIDTH, closing_brace

_NEAR = 300
"""Answers further apart than this many characters don't belong to one statement."""
_LONGEST = 2000
"""The characters in one answer. This and the next limit keep a response that loops from taking quadratic time."""
_MOST_MARKS = 50


def _words(english: str, chinese: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{english})(?![a-z])|{chinese}", re.IGNORECASE)


_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*(?:(\{)|([^\s$]*\w\}*))?")
_STATED = re.compile(
    r"(?i:\banswer(?: to (?:the|this) \w+)?(?:\s+(?:is|should be|must be|would be)\b\s*:?|[ \t]*[:=]))\s*"
    r"|^####[ \t]*(?=\S+[ \t]*$)|(?i:^#* *final answer *\n)\s*|答案(?:[是为] *:?| *:)\s*",
    re.MULTILINE,
)
# The power in 2**3 is not markup. Each branch starts with a plain character, which makes the search fast.
_MARKUP = re.compile(r"\n-{3,}|\*\*(?<![\d)]\*\*)|\*\*(?![\d(])|__|`(?<!``)(?!`)|</answer>|<\|\w+\|>|</s>")
_DELIMITER = re.compile(r"\$|\\[()\[\],;! ]|\\(?:begin|end)\{\w+\*?\}|\\q?quad|\\text\w*|\\\\|[&*]")
_TOKEN = re.compile(
    r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\\)\$[^$\n]+\$(?!\d)|\\text\s*\{[^{}]*\}|\n|\S+", re.DOTALL
)
_WORD = re.compile(
    rf"""[("']*(?!(?:sqrt|pi|sin|cos|tan|log|ln)\b)([^\W\d_][^\W\d_]*['-]?[^\W\d_]+(?:/[a-z]+)?|[I{CHINESE}])[)"'.,:;!?]*"""
)
_OPERATORS = frozenset("+-*/=\u00d7÷")
_SENTENCE_END = re.compile(r"[.!?](?=\s|$)|\n")

_RETRACTION = _words(
    r"(?:that|this|which)(?: answer)?(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))(?! if| only| for)"
    r"|wait, no|no, wait|I (?:made an? (?:mistake|error)|was wrong)|scratch that|correction:",
    "[算弄搞]错了",
)
_CORRECTION = _words(
    r"wait|actually|rather|instead|sorry|oops|no|mistake|wrong|incorrect|correct\w*|I mean|recheck\w*", "等等|不对|更正"
)
_CONCLUSION = _words(r"so|then|thus|hence|therefore|final\w*|gives?|giving|means|total|get", "因此|所以|故|最终|一共")
_GUESS = r"maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also |well )?be|another possib\w+(?: answer)?"
_HEDGE = _words(_GUESS, "可能|也许")
_ADDITION = _words(r"or|also|other|another|otherwise", "或|另")
_FILLER = _words(r"and|the|answer|is|[a-z]", "和|答案|[是为]")
_REASON = _words(r"because|since|which", "因为")
_DENIAL = _words(
    r"(?:not|\w+n't|cannot|never)(?: be| equal(?: to)?| think (?:it|the answer) is)?\s*$", r"(?:\\neq?|≠| !=|不是)\s*$"
)
_VALUE = r"(?:[a-z] ?= ?)?(?P<value>-?(?:\d|\\[a-z]*frac|\\sqrt)(?:[^\s()]*[\w}%])?|(?-i:[A-J])\b(?! [a-z]|'))"
_OR_AFTER = re.compile(
    rf"(?:^\s*(?P<unit>[a-z]+)?[\s,.;(]*(?:or|或者?)|(?:\b(?:it|answer|this) |[(.,;]\s*|^\s*)(?:{_GUESS}))"
    rf"(?:[\s,:]+(?:{_GUESS}|it|it's|is|the|answer|even|else))*"
    rf"[\s,:(]+{_VALUE}(?: +(?P<other_unit>[a-z]+))?",
    re.IGNORECASE,
)
_OR_BEFORE = re.compile(
    rf"(?<![^\s(])(?<![-+=] ){_VALUE}(?: +(?P<other_unit>[a-z]+))?[\s,.]+(?:or|或者?)"
    rf"(?:[\s,]+(?:{_GUESS}|it|is|[a-z] ?=))*\s*$",
    re.IGNORECASE,
)


class _Span(NamedTuple):
    text: str
    start: int
    end: int


def final_answers(response: str, thinking: bool = False) -> list[str]:
    """The final answer as a formula, or nothing if the response never commits to one.

    A second reading may follow, as a list, where earlier sentences box answers too: they may be steps or parts.
    With ``thinking``, the response starts inside a ``<think>`` that the chat template opened.
    """
    _, closed, text = response.rpartition("</think>")
    if "<think>" in text or (thinking and not closed):
        return []
    text = text[max(0, text.rfind("\\boxed") - 2 * _LONGEST) :]
    if not text.isascii():
        text = re.sub(f"[{CHINESE}]+", r" \g<0> ", text.translate(FULL_WIDTH))
    text = _MARKUP.sub("", text.replace("<answer>", "\nAnswer: ")).rstrip()
    marks = _marked(text)
    if marks and (retractions := list(_RETRACTION.finditer(text, marks[-1].end))):
        text, marks = text[retractions[-1].end() :], []
    if not (marks := marks or _unmarked(text)):
        return []

    group = _last_group(text, marks)
    before, after = _prose(text[max(0, group[0].start - _NEAR) : group[0].start]), _prose(text[group[-1].end :])
    if _DENIAL.search(before):
        return []
    readings = [[span.text for span in group] + _alternatives(before, after)]
    if len(readings[0]) == 1 and not _CORRECTION.search(text, marks[0].end, marks[-1].start):
        readings.append([span.text for span in marks])
    return list(dict.fromkeys(", ".join(dict.fromkeys(reading)) for reading in readings))


def _prose(text: str) -> str:
    return _DELIMITER.sub(" ", text).replace("{ ", " ").replace(" }", " ")


def _marked(text: str) -> list[_Span]:
    """The boxes, or else what follows each "Answer:"."""
    if not (boxes := _boxes(text)):
        return _statements(text, 0)
    later = _statements(text, boxes[-1].end)
    if later and later[-1].text != boxes[-1].text:
        is_corrected = _CORRECTION.search(text, boxes[-1].end, later[-1].start) and re.search(r"\d", later[-1].text)
        is_plain = all(re.fullmatch(r"-?[\d.]+|[A-J]", each[-1].text) for each in (later, boxes))
        if is_corrected or (is_plain and not text[later[-1].end :].startswith(" ")):
            return boxes + later
    return boxes


def _boxes(text: str) -> list[_Span]:
    """An empty box only quotes the prompt. If the last is never closed, it is an answer that matches nothing."""
    boxes: list[_Span] = []
    for match in (matches := list(_BOX.finditer(text))[-_MOST_MARKS:]):
        content, end = match[2], match.end()
        if match[1] and (brace := closing_brace(text[: end + _LONGEST], end)):
            content, end = text[end:brace].strip(), brace + 1
        elif match[1] and match is matches[-1]:
            content = "{"
        if content and not (boxes and match.start() < boxes[-1].end):
            boxes.append(_Span(content, match.start(), end))
    return boxes


def _statements(text: str, start: int) -> list[_Span]:
    spans = []
    for match in list(_STATED.finditer(text, start))[-_MOST_MARKS:]:
        formulas, end = _formulas(text[: match.end() + _LONGEST], match.end(), one_sentence=True)
        sentence = text[match.end() : end].strip(" .!\n")
        if formulas:
            reason = _REASON.search(text, formulas[0].end, end)
            spans.append(_together([each for each in formulas if not reason or each.start < reason.start()]))
        elif 0 < len(sentence.split()) <= 3 and sentence[-1] != ":":
            spans.append(_Span(sentence, match.end(), match.end() + len(sentence)))
    return spans


def _formulas(text: str, start: int, one_sentence: bool = False) -> tuple[list[_Span], int]:
    """Each run of tokens that are not words, unless it is denied, and where the search ended.

    "and" and "or" continue a run, and so does an operator after a unit, as in "2 bags * 3 nuts = 6 nuts".
    """
    spans: list[_Span] = []
    is_open, words, end = False, 0, start
    for token in _TOKEN.finditer(text, start):
        word, end = token[0], token.end()
        if word in ("and", "or") and is_open:
            continue
        is_article = word in ("a", "A") and re.match(r" (?!or |and |because )[a-z]{2}", text[end : end + 9])
        is_math = not (word == "\n" or is_article or _WORD.fullmatch(word))
        if is_math and spans and (is_open or (word in _OPERATORS and words <= 2)):
            gap = text[spans[-1].end : token.start()] if is_open else " "
            spans[-1] = _Span(spans[-1].text + gap + word, spans[-1].start, end)
        elif is_math:
            spans.append(_Span(word, token.start(), end))
        ends_sentence = word[-1] in ".?!\n"
        is_open = is_math and not ends_sentence and word[-1] != ":"
        words = 3 if ends_sentence else 0 if is_math else words + 1
        if ends_sentence and one_sentence:
            break
    formulas = []
    for whole, first, last in spans:
        formula = whole.rstrip(" .,:;?")
        formula = formula.removesuffix("!") if last == len(text) else formula
        formula = re.sub(r" \([^()]*$", "", formula)  # a remark that goes on in words
        formula = re.sub(r"(?<=\d) [mgshL]$", "", formula)  # in prose, this is a unit
        is_denied = _DENIAL.search(text, max(0, first - 40), first)
        if re.search(r"[\w\\]" if one_sentence else r"[\d\\$]", formula) and not is_denied:
            formulas.append(_Span(formula, first, last - len(whole) + len(formula)))
    return formulas[-_MOST_MARKS:], end


def _together(formulas: list[_Span]) -> _Span:
    """Prose with several numbers offers them all: none is picked out."""
    return _Span(", ".join(each.text for each in formulas), formulas[0].start, formulas[-1].end)


def _unmarked(text: str) -> list[_Span]:
    """The formulas of the last sentence that has any, and of its paragraph as far back as an equation."""
    formulas, _ = _formulas(text, text.rfind("\n", 0, max(0, len(text) - _LONGEST)) + 1)
    if not formulas:
        return []
    first, in_sentence = len(formulas) - 1, True
    while first and "\n\n" not in (gap := text[formulas[first - 1].end : formulas[first].start]):
        in_sentence = in_sentence and not _SENTENCE_END.search(gap)
        if not in_sentence and any("=" in each.text for each in formulas[first - 1 :]):
            break
        first -= 1
    last = _together(formulas[first:])
    return [] if _HEDGE.search(text[: last.start][-30:]) or text[last.end :].lstrip().startswith("?") else [last]


def _last_group(text: str, marks: list[_Span]) -> list[_Span]:
    """The last answer, with those before it that it neither corrects nor follows from."""
    first = len(marks) - 1
    while first and _joins(_prose(text[marks[first - 1].end : marks[first].start])):
        first -= 1
    return marks[first:]


def _joins(gap: str) -> bool:
    *earlier, lead = _SENTENCE_END.split(gap.rstrip())
    if len(gap) > _NEAR or _RETRACTION.search(gap):
        return False
    if _HEDGE.search(lead):
        return True
    if _CORRECTION.search(gap):
        return False
    if _ADDITION.search(lead) or not re.search(f"[a-zA-Z{CHINESE}]", _FILLER.sub("", gap)):
        return True
    return not earlier and not _CONCLUSION.search(gap)


def _alternatives(before: str, after: str) -> list[str]:
    """Unmarked values that are offered beside the answer. "90 minutes, or 1.5 hours" offers none."""
    unit = re.match(r"\s*([a-z]*)", after)[1]  # type: ignore[index]
    return [
        match["value"]
        for match in (_OR_BEFORE.search(before[-80:]), *_OR_AFTER.finditer(after))
        if match
        and match["value"].count("{") == match["value"].count("}")
        and (match["other_unit"] in (None, unit) or unit in ("", "or"))
    ]
