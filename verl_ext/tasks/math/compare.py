"""Decides whether an answer is the gold.

math-verify's parser reads each value, whole or not at all, and math-verify compares formulas. Numbers are compared
here, wherever they stand, because math-verify rounds them to six places and so finds all small numbers equal.
"""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify
from sympy.logic.boolalg import BooleanAtom

from verl_ext.tasks.math.notation import Part, for_the_parser, parts, spelling

ROUNDED_DIGITS = 6
"""A decimal with at least this many significant digits may be a rounded value. A shorter one is exact."""
_FLOAT_DIGITS = 15
_PRECISION = 60
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")
_INTEGER = re.compile(r"[-+]?[0-9]+(?:\.0*)?")
_CHOICE = re.compile(r"(?:\\text\{\s*)?\(?([A-J])(?:[.)]|:(?= )|(?=\s*\}?$))(?:\s*\})?\s*(?![-+*/^] |.*\([A-J]\))(.*)")
"""A choice's letter, and any value that follows it."""


@lru_cache(maxsize=4096)  # the rollouts of one problem give few different answers
def is_same(gold: str, answer: str) -> bool:
    if _INTEGER.fullmatch(gold) and _INTEGER.fullmatch(answer):
        return Decimal(gold) == Decimal(answer)
    expected, given = parts(gold), parts(answer)
    if not expected or not given:
        return False
    if len(given) >= len(expected) and _pair_up(expected, given, _same_part):
        return True
    if len(expected) > 1 and len(given) == 1:
        return _same_as_one(given[0], expected, "or" in gold)
    if len(given) > 1 and len(expected) == 1:
        if re.fullmatch("[A-J]+", letters := spelling(expected[0].value)):  # several choices
            return [spelling(each.value) for each in given] == list(letters)
        return _same_as_one(expected[0], given, "or" in answer)
    return False


def _pair_up(expected: Sequence, given: Sequence, same: Callable[[Any, Any], bool]) -> bool:
    """Whether each member has its match on the other side. A member that is repeated in the gold needs as many."""
    unused = list(given)
    for member in expected:
        matches = (each for each in sorted(unused, key=lambda each: each != member) if same(member, each))
        if (match := next(matches, None)) is None:
            return False
        unused.remove(match)
    return all(any(same(member, each) for member in expected) for each in unused)


def _same_as_one(one: Part, several: list[Part], says_or: bool) -> bool:
    """Whether a list spells out a tuple, in its order, or a set of numbers, by inequalities."""
    whole = _parse(one.value, False)
    if not isinstance(whole, sympy.Tuple | sympy.Set) and not _is_inequality(whole):
        return False
    members = [_parse(part.value, False) for part in several]
    if all(map(_is_inequality, members)):
        sets = [member.as_set() for member in members]
        union = sympy.Union(*sets)
        return _same_value(whole, sympy.Intersection(*sets) if union == sympy.Reals and not says_or else union)
    return None not in members and _same_value(whole, sympy.Tuple(*members))


def _same_part(gold: Part, answer: Part) -> bool:
    if gold.unit and answer.unit and gold.unit != answer.unit:
        return False
    if gold.left and (answer.left or not gold.is_named) and spelling(gold.left) != spelling(answer.left):
        return bool(answer.left) and _same_equation(gold, answer)
    if _same_text(gold.value, answer.value):
        return True
    if gold.unit == "%" and not answer.unit:
        return _same_text(f"({gold.value})%", answer.value)
    if answer.unit == "%" and not gold.unit:
        return _same_text(gold.value, f"({answer.value})%")
    return False


def _same_equation(gold: Part, answer: Part) -> bool:
    texts = (gold.left, gold.value, answer.left, answer.value)
    if (spelling(gold.left), spelling(gold.value)) == (spelling(answer.value), spelling(answer.left)):
        return True
    sides = [_parse(text, _case_matters(*texts)) for text in texts]
    if not all(isinstance(side, sympy.Expr) for side in sides):
        return False
    if gold.is_named and answer.is_named and _same_value(sides[0], sides[2]):
        return _same_value(sides[1], sides[3])
    ratio = sympy.simplify(_exact(sides[0] - sides[1]) / _exact(sides[2] - sides[3]))
    return bool(ratio.is_number and ratio.is_finite and not ratio.is_zero and (sides[0] - sides[1]).free_symbols)


def _same_text(gold: str, answer: str) -> bool:
    expected, given = spelling(gold), spelling(answer)
    if expected == given:
        return bool(expected)
    if _INTEGER.fullmatch(expected) and _INTEGER.fullmatch(given):
        return Decimal(expected) == Decimal(given)
    ours, theirs = (_CHOICE.fullmatch(each) for each in (gold, answer))
    if ours and theirs:
        return ours[1] == theirs[1] and (not (ours[2] and theirs[2]) or is_same(ours[2], theirs[2]))
    if (choice := ours or theirs) and choice[2]:
        return is_same(choice[2], answer) if ours else is_same(gold, choice[2])
    if expected.isalpha() and given.isalpha() and (_is_word(gold) or _is_word(answer)):
        return expected.casefold() == given.casefold()
    if any(re.fullmatch(r"\d\d?:[0-5]\d", each) for each in (expected, given)) and ":" in expected and ":" in given:
        return expected.lstrip("0") == given.lstrip("0")  # 4:30 is not the ratio 2:15
    keep_case = _case_matters(gold, answer)
    values = _parse(gold, keep_case), _parse(answer, keep_case)
    return values[0] is not None and values[1] is not None and _same_value(*values)


def _is_word(text: str) -> bool:
    """As opposed to a product, whose letters may come in any order."""
    return bool(re.fullmatch(r"\\text\{.*\}|[A-Z]{2,}|[A-Z][a-z]{2,}|[a-z]{4,}", text))


def _case_matters(*texts: str) -> bool:
    """Whether a formula uses a letter in both cases, as M/m does."""
    for text in texts:
        letters = set(re.findall(r"\\[a-zA-Z]+|[a-zA-Z]", text))
        if len({letter.lower() for letter in letters}) < len(letters):
            return True
    return False


@lru_cache(maxsize=4096)
def _parse(text: str, keep_case: bool) -> Any:
    """None unless the whole of ``text`` is a formula."""
    text = for_the_parser(text)
    if _INTEGER.fullmatch(text):
        return sympy.Integer(int(Decimal(text)))
    if re.search(r"dots|\.\.", text):  # the parser would skip them
        return None
    text = normalize_latex(text, _NORMALIZATION)
    if re.search(r"(?<![\d_^])\d+\s+\d", text):  # the parser would add them
        return None
    try:
        conversion = ConversionConfig(lowercase_symbols=not keep_case)
        value = latex2sympy(text, is_real=True, normalization_config=None, conversion_config=conversion)
    except Exception:  # the parser raises nothing narrower
        return None
    if not isinstance(value, sympy.Basic | sympy.MatrixBase) or isinstance(value, BooleanAtom):
        return None
    if value.has(sympy.zoo, sympy.nan):
        return None
    # Left alone, dx/dt would evaluate to 0, and i would be a variable.
    meanings = {each: sympy.Symbol(str(each)) for each in value.atoms(sympy.Derivative)}
    return value.xreplace(meanings | {sympy.Symbol("i", real=True): sympy.I})


def _same_value(gold: Any, answer: Any) -> bool:
    if gold == answer:
        return True
    pair = (gold, answer)
    if all(isinstance(each, sympy.Set) or _is_inequality(each) for each in pair):
        return _same_set(gold, answer)
    if any(isinstance(each, sympy.Tuple | sympy.MatrixBase) for each in pair):
        if all(isinstance(each, sympy.MatrixBase) for each in pair) and gold.shape != answer.shape:
            return False
        first, second = map(_coordinates, pair)
        return len(first) == len(second) > 0 and all(map(_same_value, first, second))
    if any(isinstance(each, sympy.MatrixExpr) for each in pair):
        evaluated = [each.doit() for each in pair]
        return any(isinstance(each, sympy.MatrixBase) for each in evaluated) and _same_value(*evaluated)
    if not all(isinstance(each, sympy.Expr) for each in pair):
        return False
    if gold.is_number and answer.is_number:
        return _same_number(gold, answer)
    return _is_zero(_exact(gold) - _exact(answer))


def _is_zero(difference: sympy.Expr) -> bool:
    """math-verify compares a lone symbol only by its name, so it is given neither side, but their difference."""
    return not difference.is_Symbol and _verify(sympy.S.Zero, difference)


def _verify(gold: Any, answer: Any) -> bool:
    return verify(gold, answer, numeric_precision=_PRECISION, timeout_seconds=None)


def _is_inequality(value: Any) -> bool:
    return isinstance(value, sympy.Rel | sympy.And)


def _coordinates(value: Any) -> list:
    if isinstance(value, sympy.Interval):  # (1, 2) is parsed as an interval, and (2, 1) as a point
        return [value.start, value.end] if value.is_open else []
    value = value.doit() if isinstance(value, sympy.MatrixExpr) else value
    return list(value) if isinstance(value, sympy.Tuple | sympy.MatrixBase) else []


def _same_set(gold: Any, answer: Any) -> bool:
    inequalities = [each for each in (gold, answer) if _is_inequality(each)]
    if len(set().union(*(each.free_symbols for each in inequalities))) > 1:
        return len(inequalities) == 2 and _verify(_exact(gold), _exact(answer))
    gold, answer = (_exact(each).as_set() if _is_inequality(each) else each for each in (gold, answer))
    if isinstance(gold, sympy.Interval) and isinstance(answer, sympy.Interval):
        same_ends = (gold.left_open, gold.right_open) == (answer.left_open, answer.right_open)
        return same_ends and _same_value(gold.start, answer.start) and _same_value(gold.end, answer.end)
    for kind in (sympy.FiniteSet, sympy.Union):
        if isinstance(gold, kind) and isinstance(answer, kind) and _pair_up(gold.args, answer.args, _same_value):
            return True
    return bool(_exact(gold).symmetric_difference(_exact(answer)).is_empty)


def _exact(value: Any) -> Any:
    return value.xreplace({each: sympy.Rational(str(each)) for each in value.atoms(sympy.Float)}).doit()


def _digits(value: sympy.Expr) -> int:
    """The significant digits of the longest decimal in ``value``, or 0."""
    mantissas = [str(each).partition("e")[0] for each in value.atoms(sympy.Float)]
    return max((len(each.replace(".", "").strip("-0")) for each in mantissas), default=0)


def _same_number(gold: sympy.Expr, answer: sympy.Expr) -> bool:
    first, second = _exact(gold), _exact(answer)
    if first.is_infinite or second.is_infinite or sympy.nan in (first, second):
        return first == second and first in (sympy.oo, -sympy.oo)
    difference = first - second
    if difference == 0:
        return True
    if first == 0 or second == 0:
        return _is_zero(difference)
    size, error = abs(first.evalf(_PRECISION)), abs(first.evalf(_PRECISION) - second.evalf(_PRECISION))
    for rounded, other in ((gold, second), (answer, first)):
        digits = min(_digits(rounded), _FLOAT_DIGITS)
        if digits >= (_FLOAT_DIGITS if other.is_Integer else ROUNDED_DIGITS):
            last_place = sympy.Integer(10) ** (Decimal(str(size)).adjusted() + 1 - digits)
            if error <= last_place / 2:
                return True
    return not difference.is_Rational and bool(error <= size / 10 ** (_PRECISION - 10))
