"""Pruning never changes a filter's result, for every type and transform. Plain Python says what the result is."""

import math
import operator
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyiceberg.transforms import parse_transform
from pyiceberg.types import IcebergType

from iceberg_orchestrate import col
from iceberg_orchestrate.kernels.arrays import stored
from iceberg_orchestrate.kernels.row_keys import transformed
from iceberg_orchestrate.scan.file_pruning import judge_file_sets
from iceberg_orchestrate.spec.arrow_types import primitive_from_arrow
from iceberg_orchestrate.spec.arrow_versions import UUID
from iceberg_orchestrate.spec.binding import AllOf, PartitionTest, bind
from iceberg_orchestrate.spec.manifests import ADDED, DataFile, Entry, Statistics
from iceberg_orchestrate.spec.pruning import judge_files
from iceberg_orchestrate.spec.transforms import Transform
from iceberg_orchestrate.spec.values import NAN, to_bytes
from iceberg_orchestrate.storage.avro import open_container
from iceberg_orchestrate.storage.manifest_decoding import decode_columns, file_set
from iceberg_orchestrate.storage.manifest_writer import encode_manifest

pytestmark = pytest.mark.usefixtures("no_garbage")

EPOCH = datetime(1970, 1, 1)


def near(*anchors, step=1):
    """Values that crowd around the places where transforms and encodings have their edges."""
    return st.builds(lambda anchor, n: anchor + n * step, st.sampled_from(anchors), st.integers(-2, 2))


def integers(bits):
    return near(-(2 ** (bits - 1)) + 2, -10, 0, 10, 2 ** (bits - 1) - 3) | st.integers(
        -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    )


def floats(width):
    return st.sampled_from([0.0, -0.0, math.nan, math.inf, -math.inf, 1.5]) | st.floats(width=width)


def decimals(precision):
    return (near(-10, 0, 10, 128) | st.integers(-(10**precision) + 20, 10**precision - 1)).map(
        lambda n: Decimal(f"{n}e-2")
    )


def texts(alphabet, join):
    long = st.sampled_from(alphabet).map(lambda letter: [letter] * 15)
    return st.builds(lambda a, b: join(a + b), st.just([]) | long, st.lists(st.sampled_from(alphabet), max_size=3))


MOMENTS = near(
    EPOCH, datetime(1969, 1, 1), datetime(2024, 3, 1), datetime(2024, 3, 1, 5), step=timedelta(microseconds=1)
)
MOMENTS |= st.datetimes(datetime(1700, 1, 1), datetime(2200, 1, 1))
CALENDAR = ["year", "month", "day"]
TYPES = {
    "boolean": (pa.bool_(), st.booleans(), []),
    "int": (pa.int32(), integers(32), ["bucket[3]", "truncate[10]"]),
    "long": (pa.int64(), integers(64), ["bucket[3]", "truncate[10]"]),
    "float": (pa.float32(), floats(32), []),
    "double": (pa.float64(), floats(64), []),
    "decimal9": (pa.decimal128(9, 2), decimals(9), ["bucket[3]", "truncate[10]"]),
    "decimal38": (pa.decimal128(38, 2), decimals(38), ["bucket[3]", "truncate[10]"]),
    "date": (
        pa.date32(),
        near(date(1970, 1, 1), date(2024, 3, 1), step=timedelta(1)) | st.dates(),
        ["bucket[3]", *CALENDAR],
    ),
    "time": (pa.time64("us"), st.times() | st.just(time()), ["bucket[3]"]),
    "timestamp": (pa.timestamp("us"), MOMENTS, ["bucket[3]", *CALENDAR, "hour"]),
    "timestamptz": (
        pa.timestamp("us", "UTC"),
        MOMENTS.map(lambda m: m.replace(tzinfo=UTC)),
        ["bucket[3]", *CALENDAR, "hour"],
    ),
    "timestamp_ns": (pa.timestamp("ns"), MOMENTS, ["bucket[3]", *CALENDAR, "hour"]),
    "string": (
        pa.string(),
        texts(["a", "b", "\0", "é", "\ud7ff", "\U0010ffff"], "".join),
        ["bucket[3]", "truncate[2]"],
    ),
    "binary": (pa.binary(), texts([0, 1, 0x7F, 0x80, 0xFF], bytes), ["bucket[3]", "truncate[2]"]),
    "fixed": (pa.binary(2), st.binary(min_size=2, max_size=2), ["bucket[3]"]),
    "uuid": (UUID, (near(2, 2**127) | st.integers(0, 2**128 - 1)).map(lambda n: uuid.UUID(int=n)), ["bucket[3]"]),
}
CASES = [(name, transform) for name, (_, _, more) in TYPES.items() for transform in ["void", "identity", *more]]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
SETTINGS = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}


def filters(name, literals):
    """Pairs of an expression and the same test in Python, with None for SQL's unknown."""
    x = col("x")

    def unless_null(test):
        return lambda value: None if value is None else test(value)

    leaves = [
        st.builds(
            lambda op, v: (op(x, v), unless_null(lambda value: op(value, v))), st.sampled_from(COMPARISONS), literals
        ),
        st.lists(literals, max_size=3).map(lambda vs: (x.isin(vs), unless_null(lambda value: value in vs))),
        st.just((x.is_null(), lambda value: value is None)),
    ]
    if name in ("float", "double"):
        leaves.append(st.just((x.is_nan(), lambda value: value != value)))
    if name == "string":
        prefixes = st.builds(lambda text, length: text[:length], literals, st.sampled_from([0, 1, 2, 3, 16, 17]))
        leaves.append(prefixes.map(lambda p: (x.starts_with(p), unless_null(lambda value: value.startswith(p)))))

    def negate(pair):
        return ~pair[0], lambda value: None if (result := pair[1](value)) is None else not result

    def join(a, b, decisive):
        def test(value):
            results = {a[1](value), b[1](value)}
            return decisive if decisive in results else None if None in results else not decisive

        return (a[0] | b[0]) if decisive else (a[0] & b[0]), test

    return st.recursive(
        st.one_of(leaves), lambda inner: inner.map(negate) | st.builds(join, inner, inner, st.booleans()), max_leaves=3
    )


def array(values, kind):
    if kind == UUID:
        return pa.array([value and value.bytes for value in values], pa.binary(16)).cast(kind)
    return pa.array(values, kind)


@pytest.mark.parametrize(("name", "transform"), CASES)
@settings(max_examples=4, **SETTINGS)
@given(data=st.data())
def test_scans_and_deletes_agree_with_python(catalog, name, transform, data):
    kind, values, _ = TYPES[name]
    parsed = Transform.parse(transform)
    term = f"{parsed.name}({parsed.size}, x)" if parsed.size else f"{parsed.name}(x)"
    schema, properties = pa.schema([("id", pa.int64()), ("x", kind)]), {"write.parquet.row-group-limit": 2}
    if transform != "void":  # so that partition values alone have to be right too
        properties["write.metadata.metrics.default"] = data.draw(st.sampled_from(["none", "truncate(16)"]))
    table = catalog.create_table(f"db.t{uuid.uuid4().hex}", schema, [term], properties=properties, format_version=3)
    stored_values = []
    for batch in data.draw(
        st.lists(st.lists(st.none() | values | values, min_size=1, max_size=4), min_size=3, max_size=3)
    ):
        table.append(pa.table([range(len(stored_values), len(stored_values) + len(batch)), array(batch, kind)], schema))
        stored_values += batch
    present = [value for value in stored_values if value is not None and value == value]
    literals = (
        values.filter(lambda value: value == value) | st.sampled_from(present)
        if present
        else values.filter(lambda v: v == v)
    )
    for expression, test in data.draw(st.lists(filters(name, literals), min_size=8, max_size=8)):
        expected = [index for index, value in enumerate(stored_values) if test(value)]
        scan = table.scan(expression, ["id"])
        assert sorted(scan.to_arrow()["id"].to_pylist()) == expected, str(expression)
    assert scan.count() == table.delete(expression).deleted_rows == len(expected)
    assert sorted(table.scan().to_arrow()["id"].to_pylist() + expected) == list(range(len(stored_values)))


@pytest.mark.parametrize(("name", "transform"), [case for case in CASES if case[1] not in ("void", "identity")])
@settings(max_examples=10, **SETTINGS)
@given(data=st.data())
def test_transforms_of_columns_and_of_single_values_agree_with_pyiceberg(name, transform, data):
    kind, values, _ = TYPES[name]
    source, ours = primitive_from_arrow(kind, 3), Transform.parse(transform)
    column = stored(array([None, *data.draw(st.lists(values, min_size=5, max_size=5))], kind))
    singly = [ours.apply(source, value) for value in column.to_pylist()]
    assert transformed(column, ours, source).to_pylist() == singly
    theirs = parse_transform(transform).transform(IcebergType.model_validate(str(source)))
    for value, result in zip(column.to_pylist()[1:], singly[1:], strict=True):
        wrapped = ours.name == "truncate" and name in ("int", "long") and result > value  # as Java's does
        too_precise = name == "decimal38" and len(value.as_tuple().digits) > 28  # PyIceberg rounds these
        assert wrapped or too_precise or theirs(value) == result


def foreign_statistics(source, values):
    """What any writer may have left: any part missing, bounds reversed or NaN, or of an earlier type's width."""
    bounds = st.sampled_from([to_bytes(source, value) for value in values])
    if source.name in ("long", "double", "timestamp", "timestamp_ns"):
        bounds = (
            st.just(bounds)
            | st.just(bounds | st.binary(min_size=4, max_size=4))
            | st.just(st.binary(min_size=4, max_size=4))
        )
    else:
        bounds = st.just(bounds) | st.just(bounds | st.just(b"\xc3")) if source.name == "string" else st.just(bounds)

    def of_x(values):
        return st.builds(
            lambda value, other: other | value,
            st.fixed_dictionaries({2: values}) | st.fixed_dictionaries({}, optional={2: values}),
            st.fixed_dictionaries({}, optional={1: values}),
        )

    counts = of_x(st.sampled_from([0, 0, 1, 2]))
    return bounds.map(lambda b: st.builds(Statistics, st.just({}), of_x(st.just(2)), counts, counts, of_x(b), of_x(b)))


@pytest.mark.parametrize(("name", "transform"), CASES)
@settings(max_examples=6, **SETTINGS)
@given(data=st.data())
def test_columns_get_the_verdicts_that_single_files_get(catalog, name, transform, data):
    kind, values, others = TYPES[name]
    source, parsed = primitive_from_arrow(kind, 3), Transform.parse(transform)
    term = f"{parsed.name}({parsed.size}, x)" if parsed.size else f"{parsed.name}(x)"
    schema = pa.schema([("id", pa.int64()), ("x", kind)])
    metadata = catalog.create_table(f"db.t{uuid.uuid4().hex}", schema, [term], format_version=3)._handle.load().metadata
    pool = [
        data.draw(values.filter(lambda value: value == value)),
        *data.draw(st.lists(values, min_size=4, max_size=4)),
    ]
    stored_pool = stored(array(pool, kind)).to_pylist()

    def partitions(transform):
        found = (transform.apply(source, value) for value in [None, *stored_pool])
        return st.sampled_from([(value if value == value else NAN,) for value in found])

    statistics = data.draw(foreign_statistics(source, stored_pool))
    described = data.draw(st.lists(st.tuples(partitions(parsed), statistics), min_size=15, max_size=15))
    files = [DataFile(f"f{n}", "PARQUET", 0, p, 2, 9, statistics=s) for n, (p, s) in enumerate(described)]
    manifest, encoded = encode_manifest(metadata, "m", [Entry(ADDED, 1, None, None, file) for file in files], 1, 1)
    decoded = decode_columns(open_container(encoded, "m"), True, natively=data.draw(st.booleans()))
    columns = file_set(metadata, manifest, decoded, lambda: decoded.statistics)
    literals = st.sampled_from([value for value in pool if value == value])
    expressions = data.draw(st.lists(filters(name, literals), min_size=12, max_size=12))
    bounds = [bind(expression, metadata.schema) for expression, _ in expressions]
    other = Transform.parse(data.draw(st.sampled_from(["identity", *others])))
    wanted = PartitionTest(((metadata.schema.column("x"), other),), data.draw(st.frozensets(partitions(other))))
    for bound in [*bounds, wanted, AllOf((bounds[0], wanted))]:
        expected = list(map(judge_files(bound, metadata.spec), files))
        assert judge_file_sets(bound, metadata.spec)(columns).tolist() == expected, bound
