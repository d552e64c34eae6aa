"""Rows of every type that Spark has, with the values that writers get wrong."""

import math
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa

MOMENTS = [
    datetime(1969, 12, 31, 23, 59, 58, 999999),
    datetime(1970, 1, 1),
    datetime(2026, 3, 1, 9, 30, 0, 120000),
    datetime(1900, 2, 28, 23),
    datetime(2026, 3, 31, 23, 59, 59, 999999),
]
UUIDS = [uuid.UUID(f"{first}79c3e09-677c-4bbd-a479-3f349cb785e7") for first in "07f8c"]
POINT = pa.struct([pa.field("x", pa.int32(), False), pa.field("label", pa.string())])

PRIMITIVES = {
    "flag": (pa.bool_(), [True, False, True, True, False]),
    "small": (pa.int32(), [-(2**31) + 8, -1, 0, 2**31 - 1, 34]),
    "big": (pa.int64(), [-(2**63) + 8, -11, 0, 2**63 - 1, 2**53 + 1]),
    "single": (pa.float32(), [-0.0, 0.0, math.nan, -math.inf, 1.5]),
    "wide": (pa.float64(), [math.nan, -0.0, 1e300, math.inf, -2.25]),
    "cents": (pa.decimal128(9, 2), [Decimal(v) for v in ("-0.01", "0.00", "9999999.99", "-1.28", "1.28")]),
    "money": (pa.decimal128(18, 4), [Decimal(v) for v in ("-5.0001", "0.0000", "99999999999999.9999", "-1", "7")]),
    "huge": (pa.decimal128(38, 10), [Decimal(v) for v in ("-1e-10", "0", "9" * 28 + ".5", "-" + "9" * 27, "14.2")]),
    "dated": (pa.date32(), [date(1969, 12, 31), date(1970, 1, 1), date(9999, 12, 31), date(1, 1, 1), date(2026, 3, 1)]),
    "clock": (pa.timestamp("us"), MOMENTS),
    "moment": (pa.timestamp("us", "UTC"), [moment.replace(tzinfo=UTC) for moment in MOMENTS]),
    "words": (pa.string(), ["", "a/b=c %20+", "\U0001f600" * 17, "\uffff" + "z" * 20, "iceberg, and a long tail"]),
    "blob": (pa.binary(), [b"", b"\x00", b"\xff" * 20, b"\x80\x01", b"a" * 17]),
    "token": (pa.uuid(), [value.bytes for value in UUIDS]),
    "triple": (pa.binary(3), [b"\x00\x00\x00", b"abc", b"\xff\xff\xff", b"\x80\x00\x01", b"\x7f\xff\x00"]),
}
NESTED = {
    "point": (POINT, [{"x": 1, "label": "a"}, {"x": -2, "label": None}, None, {"x": 4, "label": ""}, None]),
    "numbers": (pa.list_(pa.int64()), [[], [None], [1, 2, 3], None, [4]]),
    "points": (pa.list_(POINT), [[None], [{"x": 1, "label": None}], [], None, [{"x": 2, "label": "b"}] * 2]),
    "grid": (pa.list_(pa.list_(pa.float64())), [[[]], [None, [math.nan]], [], [[1.0], [2.0, None]], None]),
    "tags": (pa.map_(pa.string(), pa.string()), [[], [("a", None)], [("a", "1"), ("b", "2")], None, [("", "")]]),
    "deep": (
        pa.map_(pa.int32(), pa.struct({"days": pa.list_(pa.date32()), "price": pa.decimal128(9, 2)})),
        [[(1, None)], [(2, {"days": [date(1969, 1, 1)], "price": Decimal("-1.50")})], [], None, []],
    ),
}


def every_type(*without):
    """Five rows of values, and one of nulls."""
    columns = {name: pa.array([*values, None], kind) for name, (kind, values) in (PRIMITIVES | NESTED).items()}
    return pa.table({"id": range(6), **columns}).drop_columns(list(without))


def literal(value):
    """A value of Arrow's, in Spark's SQL."""
    kind, value = value.type, value.as_py()
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    if isinstance(value, datetime):
        return f"{'TIMESTAMP' if value.tzinfo else 'TIMESTAMP_NTZ'} '{value.isoformat(' ')}'"
    if isinstance(value, float):
        return f"{'float' if kind == pa.float32() else 'double'}('{value}')"
    if isinstance(value, Decimal):
        return f"CAST('{value:f}' AS decimal({kind.precision}, {kind.scale}))"
    return (
        f"DATE '{value}'" if isinstance(value, date) else f"'{value}'" if isinstance(value, str | uuid.UUID) else value
    )
