"""Whatever is written comes back or is refused; it is never changed, and nothing else is raised.

Set FUZZ_EXAMPLES for a longer search with a random seed.
"""

import csv
import datetime as dt
import io
import json
import os
from decimal import Decimal
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from iceberg_orchestrate.errors import UnreadableFile
from iceberg_orchestrate.files import delimited, json_records
from iceberg_orchestrate.spec.arrow_versions import UUID

pytestmark = pytest.mark.usefixtures("small_blocks")
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzz = settings(
    max_examples=EXAMPLES or 40,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

TEXT = st.text("ab1 ,;|\t\"\n\r\\é.'", max_size=8)
PIECES = [*',,;\t"\n\n\r .-:/{}[]0019ae\0é', "NA", "03/04/2024", "2024-01-02", "10:00", "Z", "1,234", "1.5", "true"]
NOISE = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)
TYPES = [pa.string(), pa.int32(), pa.float32(), pa.decimal128(9, 2), pa.date32(), pa.time64("us"), pa.bool_()]
TYPES += [pa.timestamp("ns", "UTC"), UUID, pa.binary(2), pa.list_(pa.int32()), pa.struct({"a": pa.int32()})]
TYPES += [pa.map_(pa.string(), pa.int32())]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*PIECES, ""])
KEYS = st.sampled_from("abA")
JSON = st.recursive(SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v), max_leaves=4)


def outcome(files, content, schema, **options):
    try:
        table = files.read(content, schema, **options)
    except UnreadableFile as error:
        return str(error)
    return table.schema, repr(table.to_pylist())


@fuzz
@given(
    rows=st.lists(
        st.tuples(TEXT.map("x{}".format), st.integers(-(10**7), 10**7), st.dates(dt.date(1900, 1, 1))),
        min_size=1,
        max_size=5,
    ),
    repeat=st.sampled_from([1, 15]),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Report\r\n", "Report; May, 2024\r\n\r\n"]),
    marks=st.sampled_from([(".", ""), (".", ","), (",", ""), (",", ".")]),
    date_format=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y"]),
    existing=st.booleans(),
)
def test_a_saved_table_comes_back(
    files, rows, repeat, delimiter, quoting, encoding, title, marks, date_format, existing
):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, quoting=quoting)
    writer.writerow(["s", "n", "d"])
    for text, cents, day in rows * repeat:
        number = f"{Decimal(cents).scaleb(-2):,}".translate({ord("."): marks[0], ord(","): marks[1]})
        writer.writerow([text, number, day.strftime(date_format)])
    schema = {"s": pa.string(), "n": pa.float64(), "d": pa.date32()} if existing else None
    try:
        table = files.read((title + out.getvalue()).encode(encoding), schema)
    except UnreadableFile as error:
        unsure_order = "Set date_order" in str(error) and all(day.day <= 12 for _, _, day in rows)
        assert unsure_order or (encoding == "cp1252" and "ééé" in out.getvalue())
    else:
        assert table.to_pylist() == [{"s": s, "n": cents / 100, "d": day} for s, cents, day in rows * repeat]


@fuzz
@given(st.lists(st.tuples(TEXT, TEXT, st.sampled_from(["{},{}", '"{}",{}', '{},"{}"', "{},{},"])), max_size=3))
def test_arrow_splits_csv_as_python_does(files, rows):
    content = "a,b\n" + "x,y\n" * 70 + "".join(form.format(a, b) + "\n" for a, b, form in rows) + "x,y\n" * 70
    schema = {"a": pa.string(), "b": pa.string()}
    with mock.patch.object(delimited, "_regular_end", return_value=0):
        expected = outcome(files, content, schema, null_values=["1"])
    assert outcome(files, content, schema, null_values=["1"]) == expected


@fuzz
@given(st.lists(st.dictionaries(KEYS, JSON, max_size=2), min_size=1, max_size=3), st.none() | st.sampled_from(TYPES))
def test_arrow_parses_json_as_python_does(files, records, target):
    content = "".join((json.dumps(record) + "\n") * 12 for record in records)
    schema = target and {"a": target}
    with mock.patch.object(json_records, "_parse_with_arrow", return_value=None):
        expected = outcome(files, content, schema, format="jsonl")
    found = outcome(files, content, schema, format="jsonl")
    assert found == expected or (isinstance(found, str) and isinstance(expected, str))


@fuzz
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), min_size=1, max_size=3))
def test_an_inferred_type_holds_every_value(files, values):
    content = "id,v\n" + "".join('1,"{}"\n'.format(value.replace('"', '""')) for value in values)
    try:
        assert len(files.read(content, delimiter=",")) == len(values)
    except UnreadableFile as error:
        assert any(f"Set {option}" in str(error) for option in ("decimal", "date_order", "timezone"))


@fuzz
@given(
    st.sampled_from([b"", b"a\n", b"a,b\n", b'{"a":', b"\xff\xfe", b"PAR1", b"Obj\x01", b"\x1f\x8b"]),
    NOISE.map(str.encode) | st.binary(max_size=30),
    st.none() | st.sampled_from(TYPES),
)
def test_noise_raises_only_our_error(files, start, noise, target):
    try:
        files.read(start + noise, target and {"a": target})
    except UnreadableFile as error:
        # A bug in the reader would come wrapped as a failure to read the file.
        assert not isinstance(error.__cause__, LookupError | TypeError | AttributeError) or start == b"Obj\x01"
        assert "data.csv" in str(error)
