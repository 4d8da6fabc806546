"""Finds a prompt's own request for the answer's form, so that the model gets one request and not two."""

import re

INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."
CHOICE_INSTRUCTION = "Please reason step by step, and put the letter of your final answer within \\boxed{}."

_DAPO_START = re.compile(r"Solve the following math problem step by step\..*?\n\n")
_DAPO_END = re.compile(r"\n\nRemember to put your answer.*\Z")

_BOX = r"\\+boxed(?:\{+[ .]*(?:<?(?:your[ _])?(?:final[ _])?answer(?: here)?>?)?\}+|(?! ?[{\d]))"
_FORM = rf"""{_BOX}|(?<!#)####(?!#)|</?answer>|["'`]answer: ?(?=["'`])|answer: (?:\$answer|<\w+>)"""
_ASKS = re.compile(
    rf"\b(?:answers?|results?|solutions?|response)\b[^.\n]{{0,100}}?(?P<form>{_FORM})|(?P<first>{_BOX})[^.\n]{{0,40}}answer",
    re.IGNORECASE,
)

# Only a clause made wholly of these words is removed. "Give your answer in metres, in \boxed{}" is part of the problem.
_OPENERS = (
    "Let's|Let\u2019s|Please|Put|Write|Give|Work|Output|Return|Provide|Present|Remember|Show|Think|Reason|End|"
    "Enclose|Place|Format|State|Make|Wrap|Finish|Explain|Answer|Your|The final|The last"
)
_FILLERS = (
    "a|an|the|your|you|it|this|that|is|be|should|must|to|of|in|on|at|as|by|with|within|inside|into|between|after|"
    "using|use|and|then|out|sure|only|final|finally|last|own|its|line|form|step|steps|reasoning|carefully|following|"
    "below|math|problem|question|answers?|results?|solutions?|response|tags?|box|like|through|solve"
)
_TOKEN = rf"""(?i:[-\s,.:!"'`$()\u201c\u201d]|{_FORM}|\b(?:{_OPENERS}|{_FILLERS})\b)"""
_LEADING = re.compile(rf"(?:Solve|{_OPENERS})\b{_TOKEN}*(?i:{_FORM}){_TOKEN}*?(?:[.:!]\s|\n)")
_TRAILING = re.compile(
    rf"(?:(?<!\S)(?=[A-Z])|,? (?:and then|and|then) (?=[a-z]))(?=(?i:((?:{_OPENERS})\b{_TOKEN}*)))\1\Z"
)
_REACH = 400


def requested_form(text: str) -> str | None:
    """ "box" or "other", if the text says how to mark the answer."""
    if not ("boxed" in text or "####" in text or "nswer>" in text or "nswer:" in text):
        return None
    forms = [match["form"] or match["first"] for match in _ASKS.finditer(text)]
    return None if not forms else "box" if any("boxed" in each for each in forms) else "other"


def without_known_wrappers(problem: str) -> str:
    """Without DAPO-Math-17k's request, and without our own."""
    if start := _DAPO_START.match(problem):
        problem = problem[start.end() :]
    if "Remember to put" in problem:
        problem = _DAPO_END.sub("", problem)
    return problem.removesuffix(INSTRUCTION).strip()


def without_request(problem: str) -> str:
    """Without a request at its start or end that says nothing else."""
    if not requested_form(problem):
        return problem
    rest = problem
    if (start := _LEADING.match(rest, 0, _REACH)) and requested_form(start[0]):
        rest = rest[start.end() :]
    if (end := _TRAILING.search(rest, max(len(rest) - _REACH, 0))) and requested_form(end[0]):
        rest = rest[: end.start()] + ("" if end[0][0].isupper() else ".")
    return rest.strip() or problem
