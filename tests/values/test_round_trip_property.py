"""Random values, in every form that data takes: each reads back equal, or the write is refused by the column's name.

DuckDB reads the tables. VALUES_EXAMPLES sets the number of examples, and makes them differ from run to run.
"""

import enum
import itertools
import math
import os
import uuid
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, assume, event, given, settings
from hypothesis import strategies as st

from iceberg_orchestrate import SchemaMismatch, UnreadableFile
from iceberg_orchestrate.files import read_files
from iceberg_orchestrate.spec.arrow_versions import UUID
from tests.steps import write
from tests.support import duckdb_query

pytestmark = pytest.mark.usefixtures("no_garbage")

EXAMPLES = int(os.environ.get("VALUES_EXAMPLES", 0))
examples = settings(
    max_examples=EXAMPLES or 50,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
NAMES = (f"db.t{number}" for number in itertools.count())
COLUMN = "the_column"


class Size(enum.IntEnum):
    SMALL = 1


class Colour(enum.Enum):
    RED = "red"


def spelt(values, *classes):
    """The same values as several classes hold them."""
    return st.one_of(values, *(values.map(cls) for cls in classes))


def decimals(digits, scale):
    return st.integers(1 - 10**digits, 10**digits - 1).map(lambda number: Decimal(f"{number}E-{scale}"))


SMALL = spelt(st.integers(-100, 100), float, Decimal, np.int8, np.int64, np.float32) | st.just(Size.SMALL)
ZONES = st.sampled_from([UTC, ZoneInfo("Europe/Paris"), timezone(timedelta(hours=-9, minutes=-30))])
MOMENTS = st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1))
INSTANTS = MOMENTS.map(lambda moment: moment.replace(tzinfo=UTC))
# For each type, values that it holds exactly.
FITTING = {
    pa.bool_(): spelt(st.booleans(), np.bool_),
    pa.int32(): st.integers(-(2**31), 2**31 - 1) | SMALL,
    pa.int64(): spelt(st.integers(-(2**63), 2**63 - 1), Decimal, np.int64) | SMALL,
    pa.float32(): spelt(st.floats(width=32), np.float32) | SMALL,
    pa.float64(): spelt(st.floats(), np.float64) | SMALL | st.just(2**70),
    pa.decimal128(9, 2): decimals(9, 2) | decimals(9, 2).map(float) | SMALL,
    pa.decimal128(38, 10): decimals(38, 10) | st.integers(-(10**27), 10**27) | SMALL,
    pa.string(): st.text(max_size=4) | st.sampled_from([Colour.RED, np.str_("a"), "a\0b"]),
    pa.binary(): spelt(st.binary(max_size=4), bytearray),
    UUID: spelt(st.uuids(), str, lambda value: value.bytes),
    pa.date32(): spelt(st.dates(), np.datetime64, lambda day: datetime.combine(day, time())),
    pa.time64("us"): st.times(),
    pa.timestamp("us"): spelt(MOMENTS, pd.Timestamp, np.datetime64, datetime.date) | st.datetimes(),
    pa.timestamp("us", "UTC"): spelt(st.builds(datetime.astimezone, INSTANTS, ZONES), pd.Timestamp),
}
MISSING = st.sampled_from([None, None, pd.NA, pd.NaT, np.datetime64("NaT", "s")])
ODD = st.one_of(
    st.integers(-(2**130), 2**130),
    st.sampled_from([2**53 + 1, 2**63, 2**64 - 1, np.uint64(2**63), 2.0**60, 1e23, math.nan, "\ud800", Fraction(1, 3)]),
    st.decimals(),
    st.times(timezones=st.just(UTC)),
    st.timedeltas(),
    st.integers(-(2**62), 2**62).flatmap(lambda ns: st.sampled_from([pd.Timestamp(ns), np.datetime64(ns, "ns")])),
    st.sampled_from([pd.Period("2026-01"), pd.Interval(1, 2), 1j, np.timedelta64(1, "s"), {}, [], {1: 2}, {3, 1}]),
    *FITTING.values(),
)
KEYS = ("a", "b", "c")
TYPES = st.recursive(
    st.sampled_from(list(FITTING)),
    lambda inner: st.one_of(
        inner.map(pa.list_),
        inner.map(lambda kind: pa.map_(pa.string(), kind)),
        st.dictionaries(st.sampled_from(KEYS), inner, min_size=1).map(pa.struct),
    ),
    max_leaves=3,
)


def values_of(kind, strays):
    if pa.types.is_struct(kind):
        fitting = st.fixed_dictionaries({}, optional={f.name: values_of(f.type, strays) for f in kind})
    elif pa.types.is_map(kind):
        fitting = st.dictionaries(st.sampled_from(KEYS), values_of(kind.item_type, strays), max_size=2)
    elif pa.types.is_list(kind):
        fitting = spelt(st.lists(values_of(kind.value_type, strays), max_size=3), tuple)
    else:
        fitting = FITTING[kind]
    return st.integers(0, 9).flatmap(lambda n: MISSING if n == 8 else ODD if n == 9 and strays else fitting)


def columns(strays):
    return TYPES.flatmap(
        lambda kind: st.tuples(st.just(kind), st.lists(values_of(kind, strays), min_size=1, max_size=4))
    )


def objects(values):
    array = np.empty(len(values), object)
    for index, value in enumerate(values):
        array[index] = value
    return array


def polars_objects(values):
    """Polars too goes by the first value, so that is one which it leaves alone."""
    return pl.Series(values=[object(), *values], dtype=pl.Object)[1:]


def records(values):
    return [{"n": n, COLUMN: value} for n, value in enumerate(values)]


FORMS = {
    "records": records,
    "stream": lambda values: ([record] for record in records(values)),
    "columns": lambda values: {"n": range(len(values)), COLUMN: values},
    "pandas": lambda values: pd.DataFrame({"n": range(len(values)), COLUMN: pd.Series(objects(values), dtype=object)}),
    "polars": lambda values: pl.DataFrame({"n": range(len(values)), COLUMN: polars_objects(values)}),
}


def is_equal(given, stored, kind, nan_is_null):
    """Whether what a reader gives for a column of this type means what was written."""
    if isinstance(given, enum.Enum):
        given = given.value
    if isinstance(given, np.datetime64):
        given = None if np.isnat(given) else pd.Timestamp(given) if given.dtype == "M8[ns]" else given.item()
    if given is None or given is pd.NA or given is pd.NaT:
        return stored is None
    if isinstance(given, float | np.floating | Decimal) and (
        given.is_nan() if type(given) is Decimal else given != given
    ):
        return stored != stored if pa.types.is_floating(kind) and not nan_is_null else stored is None
    if stored is None:
        return False
    if pa.types.is_struct(kind):
        fields = {f.name: f.type for f in kind}
        return (
            isinstance(given, Mapping)
            and given.keys() <= fields.keys()
            and all(is_equal(given.get(name), stored[name], fields[name], nan_is_null) for name in fields)
        )
    if pa.types.is_map(kind):
        pairs = list(given.items() if isinstance(given, Mapping) else given)
        return len(pairs) == len(stored) and all(
            key == read_key and is_equal(item, read_item, kind.item_type, nan_is_null)
            for (key, item), (read_key, read_item) in zip(pairs, stored, strict=True)
        )
    if pa.types.is_list(kind):
        items = sorted(given) if isinstance(given, set) else given
        return (
            isinstance(items, list | tuple | np.ndarray)
            and len(items) == len(stored)
            and all(is_equal(*pair, kind.value_type, nan_is_null) for pair in zip(items, stored, strict=True))
        )
    return is_same_scalar(given.item() if isinstance(given, np.number | np.bool_) else given, stored, kind)


def is_same_scalar(given, stored, kind):
    if kind == UUID:
        return given in (uuid.UUID(str(stored)), str(stored), uuid.UUID(str(stored)).bytes)
    if isinstance(given, uuid.UUID):
        return given.bytes == stored
    if isinstance(given, bool) != isinstance(stored, bool):
        return False
    if {type(given), type(stored)} == {float, Decimal} and given != stored:  # a short float stands for its digits
        number, exact = (given, stored) if type(given) is float else (stored, given)
        return abs(number) < 2**53 and exact in (Decimal(repr(number)), Decimal(str(np.float32(number))))
    if isinstance(given, date) and isinstance(stored, date):
        given, stored = (v if isinstance(v, datetime) else datetime.combine(v, time()) for v in (given, stored))
        if given.tzinfo and stored.tzinfo:  # Python calls a repeated hour unequal to any time in another zone
            return given - stored == timedelta()
    return given == stored


def check(catalog, data, values, kind, *, nan_is_null=False):
    """Writes to a table with a column of this type, or to a new one. Returns the refusal, if there is one."""
    name = next(NAMES)
    if kind is not None:
        catalog.create_table(name, pa.schema([("n", pa.int64()), (COLUMN, kind)]))
    try:
        table = write(catalog, {"table": name}, data() if callable(data) else data).table
    except (SchemaMismatch, UnreadableFile) as error:
        event("refused")
        assert COLUMN in str(error)
        assert catalog.table(name).snapshot() is None if kind else not catalog.table_exists(name)
        return error
    event("written")
    stored = duckdb_query(table, f"SELECT {COLUMN} FROM t ORDER BY n")[COLUMN].to_pylist()
    for value, read in zip(values, stored, strict=True):
        assert is_equal(value, read, table.schema.field(COLUMN).type, nan_is_null), (value, read, table.schema)
    return None


@examples
@given(columns(strays=False), st.sampled_from(list(FORMS)))
def test_values_that_the_column_holds_are_written_however_they_are_mixed(catalog, column, form):
    kind, values = column
    assert check(catalog, FORMS[form](values), values, kind, nan_is_null=form == "pandas") is None


@examples
@given(columns(strays=True), st.sampled_from(list(FORMS)), st.booleans())
def test_any_values_read_back_equal_or_are_refused(catalog, column, form, is_new):
    kind, values = column
    check(catalog, FORMS[form](values), values, None if is_new else kind, nan_is_null=form == "pandas")


TYPED = {
    pa.int8(): st.integers(-128, 127),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float32(): st.floats(width=32),
    pa.float64(): st.floats() | st.integers(-999, 999).map(lambda number: number / 4),
    pa.decimal128(38, 0): decimals(38, 0),
    pa.decimal128(38, 30): decimals(38, 30),
    pa.decimal128(5, 2): decimals(5, 2),
    pa.large_string(): st.text(max_size=3),
    pa.binary(): st.binary(max_size=3),
    pa.bool_(): st.booleans(),
    pa.date32(): st.dates(),
    pa.timestamp("ms"): MOMENTS.map(lambda moment: moment.replace(microsecond=0)),
    pa.timestamp("ns"): st.integers(-(2**62), 2**62).map(pd.Timestamp) | MOMENTS,
    pa.timestamp("us", "Asia/Tokyo"): INSTANTS,
    pa.duration("s"): st.just(timedelta(1)),
}
NUMBERS = [kind for kind in FITTING if str(kind).startswith(("int", "float", "double", "decimal"))]
SHAPES = [
    (lambda kind: kind, lambda value: value),
    (pa.list_, lambda value: [value, None]),
    (lambda kind: pa.struct([("a", pa.list_(kind))]), lambda value: {"a": [value]}),
]


@examples
@given(st.data(), st.sampled_from(list(TYPED)), st.sampled_from(["arrow", "pandas", "polars", "parquet"]))
def test_typed_frames_and_files_read_back_equal_or_are_refused(catalog, tmp_path, draws, source, form):
    nest, wrap = draws.draw(st.sampled_from(SHAPES))
    values = draws.draw(st.lists(st.none() | TYPED[source].map(wrap), min_size=1, max_size=3))
    target = draws.draw(st.none() | st.sampled_from(NUMBERS) | st.sampled_from(list(FITTING)))
    assume(target != UUID)  # which takes any 16 bytes
    rows = pa.table({"n": range(len(values)), COLUMN: pa.array(values, nest(source))})
    pq.write_table(rows, tmp_path / "rows.parquet")
    data = {
        "arrow": rows,
        "pandas": lambda: rows.to_pandas(types_mapper=pd.ArrowDtype),
        "polars": lambda: pl.from_arrow(rows),
        "parquet": lambda: read_files(tmp_path / "rows.parquet"),
    }[form]
    check(catalog, data, values, target and nest(target))
