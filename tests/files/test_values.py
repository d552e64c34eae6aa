import datetime as dt
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest

from iceberg_orchestrate.spec.arrow_versions import UUID

NAIVE, ZONED, MONEY = pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.decimal128(9, 2)
ID = uuid.UUID("f79c3e09-677c-4bbd-a479-3f349cb785e7")


def column(*values, delimiter=","):
    quoted = ('"' + value.replace('"', '""') + '"' for value in values)
    return f"id{delimiter}v\n" + "".join(f"1{delimiter}{value}\n" for value in quoted)


def utc(*parts):
    return dt.datetime(*parts, tzinfo=dt.UTC)


@pytest.mark.parametrize(
    ("target", "text", "value", "options"),
    [
        (pa.bool_(), " Yes", True, {}),
        (pa.bool_(), "0", False, {}),
        (pa.int32(), "+12.0", 12, {}),
        (pa.int32(), "1,234", 1234, {}),
        (pa.int32(), "1.2E+3", 1200, {}),
        (pa.int32(), "NaN", None, {}),
        (pa.int32(), "", None, {}),
        (pa.int32(), "-999", None, {"null_values": "-999"}),
        (pa.int64(), "9007199254740993.0", 9007199254740993, {}),
        (pa.float32(), "-Infinity", float("-inf"), {}),
        (pa.float64(), "12,34,567.5", 1234567.5, {}),
        (pa.float64(), "1,234", 1.234, {"decimal": ","}),
        (pa.float64(), "1,234", 1234, {"decimal": "."}),
        (pa.float64(), "1.234", 1234, {"decimal": ","}),
        (MONEY, "−1'234.50", Decimal("-1234.50"), {}),
        (MONEY, "1.5" + "0" * 45, Decimal("1.50"), {}),
        (pa.date32(), "20240304", dt.date(2024, 3, 4), {}),
        (pa.date32(), "2024/3/4 00:00:00", dt.date(2024, 3, 4), {}),
        (pa.date32(), "03/03/2024", dt.date(2024, 3, 3), {}),
        (pa.date32(), "03/04/2024", dt.date(2024, 4, 3), {"date_order": "dmy"}),
        (pa.date32(), "03/04/24", dt.date(2024, 3, 4), {"date_format": "%m/%d/%y"}),
        (pa.date32(), "45355", dt.date(2024, 3, 4), {"date_format": "excel"}),
        (pa.time64("us"), "12:05 am", dt.time(0, 5), {}),
        (pa.time64("us"), "9:05:01.25", dt.time(9, 5, 1, 250000), {}),
        (NAIVE, "3/25/2024 1:05 PM", dt.datetime(2024, 3, 25, 13, 5), {}),
        (NAIVE, "2024-03-04 10:00:00.1234560", dt.datetime(2024, 3, 4, 10, 0, 0, 123456), {}),
        (NAIVE, "2024-07-01T10:00Z", dt.datetime(2024, 7, 1, 12), {"timezone": "Europe/Paris"}),
        (ZONED, "2024-07-01 12:00", utc(2024, 7, 1, 10), {"timezone": "Europe/Paris"}),
        (ZONED, "Mon, 04 Mar 2024 10:00:00 +0130", utc(2024, 3, 4, 8, 30), {}),
        (ZONED, "2024-03-04 10:00:00 UTC", utc(2024, 3, 4, 10), {}),
        (ZONED, "1709546400000", utc(2024, 3, 4, 10), {"date_format": "epoch_ms"}),
        (pa.binary(), "aGk=", b"hi", {}),
        (pa.binary(2), "\\x6869", b"hi", {}),
        (UUID, str(ID), ID, {}),
        (pa.list_(MONEY), "[1.1, null]", [Decimal("1.10"), None], {}),
        (pa.map_(pa.int32(), pa.date32()), '{"1": "2024-03-04"}', [(1, dt.date(2024, 3, 4))], {}),
        (pa.struct({"a": UUID, "b": pa.int32()}), f'{{"A": "{ID}"}}', {"a": ID, "b": None}, {}),
    ],
)
def test_text_is_parsed_as_the_columns_type(files, target, text, value, options):
    result = files.read(column(text, ""), {"id": pa.int32(), "v": target}, **options)["v"]
    assert (result.type, result.to_pylist()) == (target, [value, None])


@pytest.mark.parametrize(
    ("target", "text", "words", "options"),
    [
        (pa.bool_(), "2", "not true or false", {}),
        (pa.int32(), "0x1F", "not a number", {}),
        (pa.int32(), "1.5", "without loss", {}),
        (pa.int32(), "2147483648", "without loss", {}),
        (pa.int32(), "1.000", "Set decimal", {}),
        (pa.int32(), "NA", "null_values", {"null_values": "?"}),
        (pa.float32(), "1e39", "without loss", {}),
        (pa.float64(), "1,234", "Set decimal", {}),
        (pa.float64(), "1,5", "set decimal", {"decimal": "."}),
        (MONEY, "1.005", "without loss", {}),
        (MONEY, str(2**128 + 5), "without loss", {}),
        (MONEY, "Infinity", "without loss", {}),
        (pa.date32(), "03/04/2024", "Set date_order", {}),
        (pa.date32(), "03/04/24", "date_format", {}),
        (pa.date32(), "03/25/2024", "in the order dmy", {"date_format": "%d/%m/%Y"}),
        (pa.date32(), "2024-02-30", "not a date", {}),
        (pa.date32(), "2024-03-04 10:00", "time of day", {}),
        (pa.time64("us"), "24:30", "not a time", {}),
        (NAIVE, "2024-03-04T10:00Z", "Set timezone", {}),
        (NAIVE, "2024-03-04 10:00:00.1234567", "can hold", {}),
        (pa.timestamp("ns"), "2500-01-01", "can hold", {}),
        (ZONED, "2024-03-04 10:00", "Set timezone", {}),
        (ZONED, "2024-10-27 02:30", "clocks change", {"timezone": "Europe/Paris"}),
        (pa.binary(3), "aGk=", "Base64", {}),
        (UUID, "123", "UUID", {}),
        (pa.list_(pa.int32()), "1, 2", "JSON", {}),
        (pa.map_(pa.int32(), pa.int32()), '{"NA": 1}', "required", {}),
    ],
)
def test_a_value_that_does_not_fit_is_refused_with_its_place(files, target, text, words, options):
    message = files.refusal(column("", text, ""), {"id": pa.int32(), "v": target}, **options)
    assert "line 3, column 'v" in message
    assert words in message


@pytest.mark.parametrize(
    ("values", "target"),
    [
        (["1", "-2", "0", "NA"], pa.int64()),
        (["1", "2.5", "1e-05", "NaN"], pa.float64()),
        (["1,234", "1,234,567"], pa.int64()),
        (["9007199254740993", "1"], pa.int64()),
        (["TRUE", "false"], pa.bool_()),
        (["09:30", "10:00:01"], pa.time64("us")),
        (["2024-03-04", "2024-03-04 10:00"], NAIVE),
        (["2024-03-04T10:00:00.123456789Z"], pa.timestamp("ns", "UTC")),
    ],
)
def test_a_new_column_gets_the_type_that_holds_every_value(files, values, target):
    assert files.read(column(*values))["v"].type == target


@pytest.mark.parametrize(
    "values",
    [
        ["1", "00123"],
        ["1.5", "-01.5"],
        ["+4930123456"],
        ["555 010 200"],
        ["192.168.100.200"],
        ["2310009E13"],
        ["0x1F"],
        ["1e999"],
        ["9" * 19],
        ["9007199254740993", "0.5"],
        ["1234567890123456.78"],
        ["1.5", "1,5"],
        ["3:16"],
        ["Y", "N"],
        ["NA"],
        ["2024-02-28", "2024-02-30"],
        ["25/03/2024", "03/25/2024"],
    ],
)
def test_what_no_other_type_keeps_stays_text(files, values):
    assert files.read(column(*values))["v"].to_pylist() == values


def test_empty_and_named_columns_are_text(files):
    table = files.read("a,b,Zip\n1,,10001\n", text_columns=["zip"])
    assert table.schema == pa.schema({"a": pa.int64(), "b": pa.string(), "Zip": pa.string()})


@pytest.mark.parametrize(
    ("content", "option"),
    [
        (column("03/04/2024"), "date_order"),
        (column("1,234"), "decimal"),
        (column("1.234", delimiter=";"), "decimal"),
        ("v\tw\n1.234\t1,5\n", "decimal"),
        (column("2024-03-04 10:00", "2024-03-04 10:00Z"), "timezone"),
    ],
)
def test_an_ambiguous_new_column_is_refused(files, content, option):
    message = files.refusal(content)
    assert "line 2, column 'v'" in message
    assert f"Set {option}" in message


def test_another_column_of_the_file_settles_a_spelling(files):
    row = files.read("a;b;c;d\n1.234;0,5;03/04/2024;25/04/2024\n").to_pylist()[0]
    assert (row["a"], row["c"]) == (1234, dt.date(2024, 4, 3))


def test_another_file_does_not(files):
    other = files.save(column("25/04/2024"), "a.csv")
    with pytest.raises(Exception, match="b.csv, line 2.*date_order"):
        files.load([other, files.save(column("03/04/2024"), "b.csv")])


@pytest.mark.parametrize("zone", [None, "UTC"])
@pytest.mark.parametrize(
    "text", ["9999-12-31", "1500-01-01T00:00:00Z", "Dec 31, 9999", "2262-04-11 23:47:16.854775808"]
)
def test_a_time_beyond_nanoseconds_does_not_wrap_round(files, text, zone):
    assert "can hold" in files.refusal(column(text), {"v": pa.timestamp("ns", zone)}, timezone="UTC")


def test_a_zone_does_not_wrap_the_first_nanoseconds_round(files):
    files.refusal(column("1677-09-21 01:00"), {"v": pa.timestamp("ns", "UTC")}, timezone="Asia/Tokyo")
