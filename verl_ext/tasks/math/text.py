"""Plain-text handling of math answers, shared by the dataset reader and the grader."""

import re

GENERATION = "verl_ext_generation"
"""The entry of ``extra_info`` in which a job tells the reward ``cut_off`` and ``thinking``."""
CHINESE = "\u4e00-\u9fff"
FULL_WIDTH = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)} | str.maketrans({"。": ". ", "、": ", "})

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_NUMBER = re.compile(r"(-?)([1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.(\d*))?")


def last_boxed(text: str) -> str | None:
    """The contents of the last \\boxed{}, if it is closed."""
    start = max((match.end() for match in _BOX.finditer(text)), default=None)
    if start is None or (end := closing_brace(text, start)) is None:
        return None
    return text[start:end]


def closing_brace(text: str, start: int) -> int | None:
    """The position of the brace that closes the one just before ``start``."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def canonical_number(text: str) -> str:
    """ "025" is 25, "27.0" is 27 and "1,000" is 1000. Anything but a plain number is left as it is."""
    match = _NUMBER.fullmatch(text.replace("{,}", ",").replace(",\\!", ","))
    if match is None:
        return text
    whole, fraction = match[2].replace(",", "").lstrip("0") or "0", (match[3] or "").rstrip("0")
    return f"{match[1]}{whole}.{fraction}" if fraction else f"{match[1]}{whole}"
