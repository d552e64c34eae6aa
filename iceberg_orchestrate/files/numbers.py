"""Numbers written as text. Arrow's casts take hexadecimal, overflow to infinity and wrap long decimals round,
so nothing reaches them unchecked."""

from __future__ import annotations

import decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import Remedy, Setting
from .chunks import Misfit

OTHER_MARK = {".": ",", ",": "."}
SPECIAL = r"(?i:[-+]?(nan|inf|infinity))"
_SPACES = " \u00a0\u202f\u2009'’"


def pattern(mark: str) -> str:
    """A number with this decimal mark. Its digits may be grouped in threes, or in the Indian way."""
    groups = [rf"[1-9]\d{{0,2}}([{separators}]\d{{3}})+" for separators in (OTHER_MARK[mark], _SPACES)]
    whole = "|".join([r"\d+", *groups, *([r"[1-9]\d?(,\d\d)+,\d{3}"] if mark == "." else [])])
    return rf"([-+−]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d{{1,4}})?|{SPECIAL})"


def matches(text: pa.Array, regex: str) -> pa.Array:
    return pc.match_substring_regex(text, f"^(?:{regex})$")


def all_match(text: pa.Array, regex: str) -> bool:
    return not matches(text, regex).false_count


def any_match(text: pa.Array, regex: str) -> bool:
    return bool(matches(text, regex).true_count)


def characters(text: pa.Array) -> bytes:
    """All the values' bytes in one piece, which is far quicker to search than the values one by one."""
    _, offsets, data = text.buffers()
    if not len(text) or data is None:
        return b""
    ends = np.frombuffer(offsets, np.int32, len(text) + 1, text.offset * 4)
    return bytes(data[int(ends[0]) : int(ends[-1])])


def parse_plain(text: pa.Array, target: pa.DataType) -> pa.Array | None:
    """The numbers, if all are written as a program writes them and fit the type."""
    content = characters(text)
    try:
        if pa.types.is_integer(target):
            return None if b"x" in content or b"X" in content else text.cast(target)
        if pa.types.is_decimal(target):
            longest = pc.max(pc.binary_length(text)).as_py() or 0
            safe = longest + target.scale <= 38 and b"e" not in content and b"E" not in content
            return text.cast(target) if safe else None
        numbers = text.cast(target)
    except pa.ArrowInvalid:
        return None
    finite = pc.is_finite(numbers)
    return None if finite.false_count and not all_match(text.filter(pc.invert(finite)), SPECIAL) else numbers


def parse_number(text: pa.Array, target: pa.DataType, mark: str) -> pa.Array:
    if (fits := matches(text, pattern(mark))).false_count:
        neither = pc.invert(pc.or_(fits, matches(text, pattern(OTHER_MARK[mark]))))
        if not neither.true_count:
            raise Misfit(
                f"is not a number with {mark!r} as its decimal mark.",
                Remedy("Correct it, or set {}.", Setting("decimal")),
                pc.invert(fits),
            )
        raise Misfit(
            "is not a number.",
            Remedy("Correct it, or add it to {} if it stands for a missing value.", Setting("null_values")),
            neither,
        )
    content = characters(text)
    for old, new in [*((c, "") for c in OTHER_MARK[mark] + _SPACES), (",", "."), ("−", "-")]:
        if old.encode() in content:
            text = pc.replace_substring(text, old, new)
    if pa.types.is_integer(target):
        text = pc.replace_substring_regex(text, r"^\+|(\d)\.0*$", r"\1")
    if (numbers := parse_plain(text, target)) is not None:
        return numbers
    if not pa.types.is_floating(target):
        try:
            exact = decimal.Context(prec=80, traps=[decimal.Inexact, decimal.InvalidOperation])
            step = decimal.Decimal(1).scaleb(-getattr(target, "scale", 0))
            values = [v and exact.quantize(decimal.Decimal(v), step) for v in text.to_pylist()]
            return pa.array(values, target if pa.types.is_decimal(target) else pa.decimal128(38)).cast(target)
        except (ArithmeticError, ValueError, TypeError):
            pass
    problem = f"does not fit the column's type, {target}, without loss. Correct it, or widen the column."
    raise Misfit(problem, where=None if pa.types.is_floating(target) else _has_too_many_digits(text, target))


def _has_too_many_digits(text: pa.Array, target: pa.DataType) -> pa.Array:
    scale = max(getattr(target, "scale", 0), 0)
    whole = target.precision - target.scale if pa.types.is_decimal(target) else len(str(2**target.bit_width))
    too_many = matches(text, rf"[-+]?(\d*\.\d{{{scale},}}[1-9]\d*|0*[1-9]\d{{{max(whole, 0)},}}(\.\d*)?)")
    if pa.types.is_signed_integer(target):
        plain = pc.if_else(matches(text, r"-?\d{1,30}"), text, "0").cast(pa.decimal128(38))
        limit = 2 ** (target.bit_width - 1)
        low, high = (pa.scalar(decimal.Decimal(n), plain.type) for n in (-limit, limit - 1))
        too_many = pc.or_(too_many, pc.or_(pc.less(plain, low), pc.greater(plain, high)))
    return too_many
