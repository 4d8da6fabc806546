"""Takes a written answer apart into names, values and units, and respells what math-verify's parser would misread."""

import re
from dataclasses import dataclass
from fractions import Fraction

from verl_ext.tasks.math.text import CHINESE, FULL_WIDTH

_TEXT = r"\\text\{([^{}]*)\}"
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+"
_SIGNS = FULL_WIDTH | str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "±": r"\pm ", "\u222a": r"\cup ", "°": r"^\circ "}
    | {"²": "^2", "³": "^3", "€": "", "£": "", "¥": "", "~": " ", "\n": " "}
)
_TYPOGRAPHY = [
    (r"\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right)(?![a-z])\.?|\\(?:displaystyle|[bB]igg?[lr]?)(?![a-z])", ""),
    (r"\\(?:text)?color\{\w+\}", ""),
    (r"或者?", " or "),
    (r"\{,\}|,\\!\s*", ","),
    (r"(?<=\d)(?:\\,| )(?=\d{3}(?!\d))", "\0"),
    (r"(?<![\d^_.\0])(\d{1,3}(?:\0\d{3})+)", lambda match: match[1].replace("\0", "")),
    (r"\\q?quad(?=\s*[a-zA-Z]\s*=)", ","),
    (r"(?<!\\)\\[,;:! ]|\\q?quad|\0", " "),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\\(?:boxed|fbox|mathbf|boldsymbol)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
    (r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm)\s*\{", r"\\text{"),
    (rf"(?<=[\d}}])\s*([{CHINESE}]+)\s*(?=,|$| or )", r"\\text{\1}"),
    (r"\\text\{\s*([a-zA-Z]+)\s*:\s*\}", r"\\text{\1} ="),
    # A qualifier that goes without saying: an identity holds for all reals, and a period repeats for all integers.
    (r",?\s*(?:\\text\{\s*for all\s*\}|\\forall)\s*[a-z]\s*\\in\s*\\mathbb\{R\}\W*$", ""),
    (r"(?:,|,?\s*\\text\{\s*(?:where|for)\s*\}|\()\s*[kmn]\s*\\in\s*\\mathbb\{Z\}\W*$", ""),
    (r"^\s*\\begin\{cases\}([^&]*)\\end\{cases\}", lambda match: re.sub(r",?\s*\\\\", ", ", match[1])),
    (r"\\text\{\s*([-+]?[\d.,/]*|\(\d+\)|[ei]|\\?%|[^{}]*\b(?:or|and)\b[^{}]*)\s*\}", r" \1 "),
    (r"\\text\{\s*([-+]?[\d.,/]+) ([^{}]*)\}", r"\1 \\text{\2}"),
    (r"\\text\{\s*per ?cent\s*\}|\bper ?cent\b|\\%", "%"),
    (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"√|(?<![\\a-z])sqrt", r"\\sqrt"),
    (r"(?<![\\a-zA-Z])(?:np\.|math\.)?(pi|(?:arc)?(?:sin|cos|tan)|ln|log|exp)(?![a-zA-Z])", r"\\\1"),
    (r"\\sqrt\s*\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    (r"\*\*", "^"),
    (r"(?<=\d)\^\{(?:\\text\{)?(?:st|nd|rd|th)\}?\}", ""),
    (r"^\{((?:[^{}]|\{[^{}]*\})+)\}$", r"\1"),
    (r"<=|\\leq(?:slant)?", r"\\le "),
    (r">=|\\geq(?:slant)?", r"\\ge "),
    (r"\\varnothing|∅", r"\\emptyset"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"^[\s,=]*(?:\\approx)?\s*|(?<!\.\.)\.\s*$", ""),
    # 1,000 is a number, but (1,000) and 5,1,000 are not.
    (rf"(?<![\d,.(\[])(?<![(\[]-)(?<!\\\{{){_GROUPED}(?!,?\d|\s*[)\]])", lambda match: match[0].replace(",", "")),
    (r"^\\\{\s*[a-z](?:\s*\\in\s*\\mathbb\{R\})?\s*(?:\||\\mid|:)(.*)\\\}$", r"\1"),
]
_FOR_THE_PARSER = [
    (r"(\d+)\.(\d*)\\(?:overline|bar)\{(\d+)\}", lambda match: _repeating(*match.groups())),
    (r"(?<![\d.])(\d+)\.(?!\d|\.)", r"\1"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?<![\w.^])(\d+(?:\.\d+)?)[eE]\+?(-?)0*(\d+)(?![\d.])", r"(\1 \\cdot 10^{\2\3})"),
    (r"^(-?\d+) +(\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"\^\s*(-\d+)", r"^{\1}"),
    (r"(\\frac\{[^{}]*\})\s*(\w)", r"\1{\2}"),
    (r"%", r"\\cdot\\frac{1}{100}"),
    # The parser adds whole numbers that stand side by side, as it does in a mixed fraction: 2(3) would be 5.
    (r"((?<![\d_^])\d+|\))\s*(?=\((?:\d+|\d+/\d+|\\frac\{\d+\}\{\d+\})\)|\\binom|\\lfloor|\\lceil)", r"\1 \\cdot "),
    (r"(\(\d+\))\s*(?=\d)", r"\1 \\cdot "),
    # It would also drop a prime, take x(0) for zero, take I and \gamma for constants, and refuse E_1 or L_\odot.
    (r"'|\^\{?\\prime\}?", "_{prime}"),
    (r"(?<![\\a-zA-Z])([a-zA-Z])\(0\)", r"\1_{0}"),
    (r"(?<![\\a-zA-Z])I(?![a-z]{2})", r"\\iota "),
    (r"\\gamma(?![a-z])", r"\\varpi "),
    (r"(?<![\\a-zA-Z])E(?=_)", r"\\Upsilon"),
    (r"_\{\s*(?:\\text\{\s*([a-zA-Z]+)\s*\}|\\(odot|oplus|max|min)\s*)\}", r"_{\1\2}"),
]
_SEPARATOR = re.compile(r"[,;]|(?<![\\a-zA-Z])(?:or|and)(?![a-zA-Z])")
_EQUALS = re.compile(r"(?<![!<>])=|\\in(?![a-z])")
_OPENING, _CLOSING = "([{", ")]}"
_NAME = re.compile(r"(?!\\(?:frac|sqrt)\{\d)(?:\\?[a-zA-Z]|[\s:']|_\w|_?\{[^{}]*\}|\([a-zA-Z\d, ]*\))+")
_DEGREE = r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree"
_UNITS = {
    spelling: spellings.split()[0]
    for spellings in (
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
        *("in inch inches", "ft foot feet", "yd yard", "mi mile", "mg milligram", "g gram", "kg kilogram", "lb pound"),
        *("ml milliliter", "l liter litre", "s sec second", "min minute", "h hr hour", "day", "week", "month", "year"),
        *("deg degree", "rad radian", "cent", "dollar", "am", "pm"),
    )
    for spelling in spellings.split()
}
_UNIT_WORD = r"(?:[a-z]{4,}|[cmk]m|[km]g|m[lL]|ft|lbs?|mph|sec|min|hrs?|deg|rad|day|sq|[ap]\.?m\.?|k?m/[sh])"
_UNIT = re.compile(
    rf"(?P<value>.*?[^\s_^])(?P<unit>(?:\s*(?:(?:/|\\cdot|\\mu)\s*)?\\text\{{[^{{}}]*\}}(?:\^\{{?-?\d\}}?)?)+"
    rf"|(?<=[\d}}])(?: +{_UNIT_WORD}(?:\^\{{?\d\}}?)?)+|(?<=\d)(?:cm|km|kg|ml|ft|mph))"
)
_NOT_A_UNIT = re.compile(
    r"(?<![\^\d-])(?<!\^\{)\d|\b(?:not|no|if|unless|maybe|perhaps|possibly|least|most|than|plus|minus|squared|cubed"
    r"|factorial|wrong|incorrect|one|two|three|four|five|six|seven|eight|nine"
    r"|half|thirds?|alpha|beta|theta)\b|^\s*[nxyz]\s*$|[不没非错半万亿]|[百千](?![米克瓦])|以[上下]|至[少多]|可能|也许"
)
_LONGEST_WITH_UNIT = 500
_MULTIPLES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}


@dataclass(frozen=True)
class Part:
    """One member of an answer's list. "x = 2 + 3 = 5 cm" has the left side "x", the value "5" and the unit "cm"."""

    left: str
    value: str
    unit: str
    """Empty unless it is "%", a number's base, or a common unit that another could contradict."""

    @property
    def is_named(self) -> bool:
        return bool(_NAME.fullmatch(self.left))


def parts(answer: str) -> list[Part]:
    """The members of a list or a set, with both signs of each ``\\pm``."""
    text = _respell(answer, _TYPOGRAPHY, _SIGNS)
    members = [member for member in _split(text, _SEPARATOR) if member]
    if len(members) == 1:
        *names, value = _split(members[0], _EQUALS)
        if (inner := re.fullmatch(r"\\\{(.+)\\\}", value)) and _is_balanced(inner[1]) and len(names) <= 1:
            members = _split(inner[1], _SEPARATOR)
    return [_part(signed) for member in members for signed in _both_signs(member)]


def for_the_parser(value: str) -> str:
    has_angle = re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value)
    value = re.sub(rf"([\d.]+)\s*(?:{_DEGREE})", r"(\\frac{\1\\pi}{180})", value) if has_angle else value
    if not re.search(r"\\frac\{d.*\}\{d|\\int", value):  # elsewhere, d x is a product
        value = re.sub(r"(?<![\\a-zA-Z_^])d(?=\s*[a-zA-Z](?![a-zA-Z]{2}))", "{d}", value)
    return _respell(re.sub(_DEGREE, "", value), _FOR_THE_PARSER)


def spelling(text: str) -> str:
    """What is left of a formula when spacing and needless markup don't count."""
    text = re.sub(r"\\[lc]?dots[bc]?", "...", re.sub(_TEXT, r"\1", text))
    return re.sub(r"([_^])\{(\w|\\[a-z]+)\}", r"\1\2", re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", text))


def _respell(text: str, rules: list, signs: dict[int, str] | None = None) -> str:
    text = text.translate(signs or {})
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _repeating(whole: str, fixed: str, period: str) -> str:
    value = (int(whole + fixed) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _depth(text: str) -> int:
    return sum(map(text.count, _OPENING)) - sum(map(text.count, _CLOSING))


def _is_balanced(text: str) -> bool:
    return all(_depth(text[: match.end()]) >= 0 for match in re.finditer(r"\\\}", text))


def _split(text: str, separator: re.Pattern[str]) -> list[str]:
    """Splits outside all brackets."""
    pieces, start = [], 0
    for match in separator.finditer(text):
        if _depth(text[start : match.start()]) <= 0:
            pieces.append(text[start : match.start()].strip())
            start = match.end()
    return [*pieces, text[start:].strip()]


def _both_signs(member: str) -> list[str]:
    """Each ``\\pm`` is free, as in the four points (±1, ±2), unless a ``\\mp`` ties them together."""
    if r"\mp" in member:
        return [member.replace(r"\pm", one).replace(r"\mp", other) for one, other in ("+-", "-+")]
    if not 1 <= member.count(r"\pm") - member.count(r"\pmod") <= 4:
        return [member]
    return [each for sign in "+-" for each in _both_signs(re.sub(r"\\pm(?!od)\s*", sign, member, count=1))]


def _part(member: str) -> Part:
    *others, value = _split(member, _EQUALS)
    left = others[0] if others else ""
    if len(others) == 1 and left and _NAME.fullmatch(value) and not _NAME.fullmatch(left):
        left, value = value, left  # 5 = x
    if based := re.fullmatch(r"(\d[\dA-F.]*)_\{?(\d+)\}?", spelling(value)):
        return Part(left, based[1], f"base {based[2]}")
    unit = ""
    if r"\text" in value or re.search(r"[ \d][a-z]", value):
        value, unit = _without_unit(value)
    if value.endswith("%"):
        value, unit = value[:-1], "%"
    elif angle := re.fullmatch(rf"([-+\d.\s]+)(?:{_DEGREE})\s*[CF]?", value):
        value, unit = angle[1], "deg"
    return Part(left, value.strip(), unit)


def _without_unit(value: str) -> tuple[str, str]:
    value = re.sub(rf"\\frac\{{({_TEXT})\}}\{{({_TEXT}(?:\^\d)?)\}}$", r"\1/\3", value)
    match = _UNIT.fullmatch(value) if len(value) <= _LONGEST_WITH_UNIT else None
    if not match or _NOT_A_UNIT.search(words := re.sub(_TEXT, r" \1 ", match["unit"])):
        return value, ""
    if re.fullmatch(_TEXT, match["value"]):
        return value, ""
    words = words.lower().replace(".", "").strip()
    if (first := words.partition(" ")[0]) in _MULTIPLES:
        return rf"({match['value']}) \cdot 10^{{{_MULTIPLES[first]}}}", ""
    return match["value"], _UNITS.get(words) or _UNITS.get(words.removesuffix("s") if len(words) > 2 else "", "")
