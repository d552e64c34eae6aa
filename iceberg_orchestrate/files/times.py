"""Dates and times written as text. Each spelling is rewritten in ISO 8601, which Arrow then checks and parses."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import Remedy, Setting
from ..kernels.zones import as_clock_times, as_instants
from ..spec.arrow_versions import ARROW
from .chunks import CORRECT_OR_NULL, Misfit
from .options import NUMERIC_DATE_FORMATS, ReadOptions

CLOCK = r"(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<f>\d+))?)? ?(?P<half>[AaPp][Mm])?"
ZONE = r"Z|z|UTC|GMT|[-+]\d\d(?::?\d\d)?"
DAY_OR_MONTH_FIRST = r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
_MOMENT = rf"^(?P<day>.+?)(?:(?:[Tt]|,? +){CLOCK} ?(?P<zone>{ZONE})?)?$"
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:n]: i for i, name in enumerate(_MONTH_NAMES.split(), 1) for n in (3, 9)} | {"sept": 9}
_DAYS = [
    re.compile(f"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{form}", re.ASCII)
    for form in (
        r"(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)",
        r"(?P<y>\d{4})(?P<m>\d\d)(?P<d>\d\d)",
        r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?(?P<m>[a-z]+)\.?,?[-/ ]?(?P<y>\d{4})",
        r"(?P<m>[a-z]+)\.?[-/ ](?P<d>\d\d?)(?:st|nd|rd|th)?,?[-/ ](?P<y>\d{4})",
    )
]
_NOT_A_DATE = (
    "is not a date in a known spelling.",
    Remedy("Correct it, or set {}, or add it to {}.", Setting("date_format"), Setting("null_values")),
)
_TIMEZONE, _DATE_ORDER = Setting("timezone"), Setting("date_order")


def given_order(options: ReadOptions) -> str | None:
    """A pattern such as %d/%m/%Y gives the order too, so that a date the other way round is not let through."""
    found = re.match(r"[^Yy]*?%([dm])", options.date_format or "")
    return options.date_order or (found and {"d": "dmy", "m": "mdy"}[found[1]])


def cast_text(text: pa.Array, target: pa.DataType) -> pa.Array:
    """Before version 23, Arrow lets a year that nanoseconds do not reach wrap round, by 584 years or more."""
    values = text.cast(target)
    if ARROW < 23 and pa.types.is_timestamp(target) and target.unit == "ns":
        written = pc.utf8_slice_codeunits(text, 0, 4).cast(pa.int64())
        if pc.greater(pc.abs(pc.subtract(pc.year(values.cast(pa.timestamp("ns"))), written)), 1).true_count:
            raise pa.ArrowInvalid("a time lies outside the years that nanoseconds reach")
    return values


def parse_time(text: pa.Array, target: pa.DataType) -> pa.Array:
    parts = pc.extract_regex(text, f"^{CLOCK}$")
    try:
        if parts.null_count == text.null_count:
            return _join("1970-01-01T", _clock(parts)).cast(pa.timestamp("ns")).cast(target)
    except pa.ArrowInvalid:
        pass
    raise Misfit(f"is not a time of day that {target} can hold.", CORRECT_OR_NULL, _unmatched(text, parts))


def _unmatched(text: pa.Array, parts: pa.Array) -> pa.Array:
    return pc.and_(text.is_valid(), parts.is_null())


def parse_moment(
    text: pa.Array, target: pa.DataType, options: ReadOptions, order: Callable[[], str | None]
) -> pa.Array:
    """Dates or timestamps. `order` is asked only if some date has its year last."""
    if not options.date_format:
        try:
            return cast_text(text, target)
        except pa.ArrowInvalid:
            pass
    local, zone = split_moment(text, options, order)
    has_zone = pc.not_equal(zone, "")
    unit = getattr(target, "unit", "us")
    try:
        naive = cast_text(local, pa.timestamp(unit))
        instant = cast_text(pc.if_else(has_zone, _join(local, zone), None), pa.timestamp(unit, "UTC"))
    except pa.ArrowInvalid:
        raise Misfit(f"is not a time that the column's type, {target}, can hold. Correct it.") from None
    if getattr(target, "tz", None):
        if has_zone.false_count:
            if not options.timezone:
                raise Misfit(
                    "has no UTC offset, but the column is a timestamp with a time zone.",
                    Remedy("Set {} to the zone it is in.", _TIMEZONE),
                    pc.invert(has_zone),
                )
            try:
                assumed = as_instants(pc.if_else(has_zone, None, naive), options.timezone)
            except pa.ArrowInvalid:
                raise Misfit(
                    f"is skipped or repeated when the clocks change in {options.timezone}. Write its UTC offset."
                ) from None
            instant = pc.coalesce(instant, assumed.cast(instant.type))
        return instant.cast(target)
    if has_zone.true_count:
        if not options.timezone:
            raise Misfit(
                "has a UTC offset, but the column has no zone.",
                Remedy("Set {} to the column's local zone.", _TIMEZONE),
                has_zone,
            )
        naive = pc.coalesce(as_clock_times(instant, options.timezone), naive)
    result = naive.cast(target)
    if pa.types.is_date(target) and (cut := pc.not_equal(result.cast(naive.type), naive)).true_count:
        raise Misfit(
            "has a time of day, which a date column would lose. Remove it, or use a timestamp column.", where=cut
        )
    return result


def split_moment(text: pa.Array, options: ReadOptions, order: Callable[[], str | None]) -> tuple[pa.Array, pa.Array]:
    """Each value's local time in ISO 8601, and its offset or an empty string."""
    if options.date_format:
        text = _each_distinct(text, partial(_formatted, date_format=options.date_format))
    parts = pc.extract_regex(text, _MOMENT)
    if parts.null_count > text.null_count:
        raise Misfit(*_NOT_A_DATE, _unmatched(text, parts))
    day = _each_distinct(pc.struct_field(parts, "day"), partial(_iso_day, order=order))
    zone = pc.replace_substring_regex(pc.struct_field(parts, "zone"), "^[A-Za-z]+", "Z")
    return _join(day, "T", _clock(parts)), zone


def _join(*pieces: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*pieces, "")


def _each_distinct(text: pa.Array, rewrite: Callable[[str], str]) -> pa.Array:
    encoded = text.dictionary_encode()
    written: list[str | Misfit] = []
    for value in encoded.dictionary.to_pylist():
        try:
            written.append(rewrite(value))
        except Misfit as error:
            written.append(error.with_traceback(None))
    if first := next((found for found in written if isinstance(found, Misfit)), None):
        alike = [isinstance(found, Misfit) and found.args == first.args for found in written]
        first.where = pa.array(alike).take(encoded.indices)
        raise first
    return pa.array(written, pa.string()).take(encoded.indices)


def _clock(parts: pa.Array) -> pa.Array:
    hour, minute, second = (pc.utf8_lpad(pc.struct_field(parts, key), 2, "0") for key in "hms")
    half = pc.ascii_lower(pc.struct_field(parts, "half"))
    if (twelve_hour := pc.not_equal(half, "")).true_count:
        number = hour.cast(pa.int32())
        if pc.and_(twelve_hour, pc.greater(number, 12)).true_count:
            raise Misfit("has both a 24-hour time and AM or PM. Correct it.")
        number = pc.if_else(pc.and_(twelve_hour, pc.equal(number, 12)), 0, number)
        hour = pc.utf8_lpad(pc.add(number, pc.if_else(pc.equal(half, "pm"), 12, 0)).cast(pa.string()), 2, "0")
    fraction = pc.utf8_rtrim(pc.utf8_rtrim(_join(".", pc.struct_field(parts, "f")), "0"), ".")
    return _join(hour, ":", minute, ":", second, fraction)


def _iso_day(text: str, order: Callable[[], str | None]) -> str:
    advice = _NOT_A_DATE
    if found := re.fullmatch(DAY_OR_MONTH_FIRST, text, re.ASCII):
        day, month, year = map(int, found.groups())
        chosen = order()
        if chosen is None and day != month and 0 < day <= 12 and 0 < month <= 12:
            raise Misfit("could have the day or the month first.", Remedy("Set {} to dmy or mdy.", _DATE_ORDER))
        if chosen == "mdy" or (chosen is None and month > 12):
            day, month = month, day
        advice = f"is not a date in the order {chosen or 'dmy'}.", Remedy("Correct it, or set {}.", _DATE_ORDER)
    elif found := next(filter(None, (form.fullmatch(text.lower()) for form in _DAYS)), None):
        year, day = int(found["y"]), int(found["d"])
        month = int(found["m"]) if found["m"].isdigit() else _MONTHS.get(found["m"], 0)
    else:
        raise Misfit(*advice)
    try:
        return dt.date(year, month, day).isoformat()
    except ValueError:
        raise Misfit(*advice) from None


def _formatted(text: str, date_format: str) -> str:
    """The value in ISO 8601 if it has the caller's format. Other columns may be spelt otherwise."""
    try:
        if date_format not in NUMERIC_DATE_FORMATS:
            return dt.datetime.strptime(text, date_format).isoformat()
        if not re.fullmatch(r"-?\d{1,20}(\.\d+)?", text):
            return text
        if date_format == "excel":  # days, counted as if 1900 had been a leap year
            since = dt.timedelta(milliseconds=round(Decimal(text) * 86_400_000))
            return (dt.datetime(1899, 12, 30) + since).isoformat() if since.days > 60 else text
        micros = Decimal(text) * {"epoch_s": 1_000_000, "epoch_ms": 1000, "epoch_us": 1}[date_format]
        return (dt.datetime(1970, 1, 1, tzinfo=dt.UTC) + dt.timedelta(microseconds=round(micros))).isoformat()
    except (ValueError, OverflowError):
        return text
