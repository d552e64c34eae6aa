import bz2
import datetime as dt
import gzip
import io
import lzma
import uuid
import zipfile
from decimal import Decimal

import fastavro
import openpyxl
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate.errors import UnreadableFile

ROWS = [{"id": 1, "name": "Zoë"}, {"id": 2, "name": None}]


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def parquet(columns, **options):
    return written(lambda out: pq.write_table(pa.table(columns), out, **options))


def avro(fields, rows):
    schema = {"type": "record", "name": "r", "fields": [{"name": k, "type": v} for k, v in fields.items()]}
    return written(lambda out: fastavro.writer(out, schema, rows))


def workbook(formats=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell, number_format in formats:
            sheet[cell].number_format = number_format
    return written(book.save)


def zipped(*contents):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for i, content in enumerate(contents):
            archive.writestr(f"part{i}", content)
    return buffer.getvalue()


CONTENTS = {
    "csv": "id,name\n1,Zoë\n2,\n".encode(),
    "jsonl": '{"id": 1, "name": "Zoë"}\n{"id": 2}\n'.encode(),
    "json": '[\r\n {"id": 1,\r\n  "name": "Zoë"},\r\n {"id": 2, "name": null}\r\n]'.encode("utf-16"),
    "parquet": parquet(pa.Table.from_pylist(ROWS)),
    "orc": written(lambda out: pyarrow.orc.write_table(pa.Table.from_pylist(ROWS), out)),
    "avro": avro({"id": "long", "name": ["null", "string"]}, ROWS),
    "excel": workbook(data=[["id", "name"], [1, "Zoë"], [2]]),
}
COMPRESSORS = {
    "none": bytes,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("codec", COMPRESSORS)
@pytest.mark.parametrize("format", CONTENTS)
def test_format_and_compression_are_told_from_the_content(files, format, codec):
    assert files.read(COMPRESSORS[codec](CONTENTS[format]), name="part-0").to_pylist() == ROWS


@pytest.mark.parametrize("format", CONTENTS)
def test_names_are_matched_in_every_format(files, format):
    table = files.read(CONTENTS[format], {"Name": pa.string(), "ID": pa.int64(), "more": pa.bool_()}, name="part-0")
    assert table.to_pydict() == {"ID": [1, 2], "Name": ["Zoë", None]}


@pytest.mark.parametrize("name", [*list(COMPRESSORS)[1:], "parquet", "orc", "avro", "excel", "json"])
def test_a_truncated_file_is_refused(files, name):
    content = CONTENTS.get(name) or COMPRESSORS[name](b"a,b\n" + b"1,2\n" * 1000)
    assert "whole" in files.refusal(content[:-6], name="part-0")


def test_an_archive_of_several_files_says_how_to_read_them(files):
    assert "zip://" in files.refusal(zipped("a\n1\n", "a\n2\n"), name="two.zip")
    assert files.load(f"zip://part*::{files.folder}/two.zip").to_pydict() == {"a": [1, 2]}


def test_files_share_one_schema(files):
    files.save("ID,x\n1,\n", "a.csv")
    files.save('{"id": 2.5, "y": true}', "b.json")
    files.save(parquet({"Id": pa.array([3], pa.int32()), "x": [dt.date(2024, 3, 4)]}), "c.parquet")
    assert files.load(files.folder).to_pydict() == {
        "ID": [1.0, 2.5, 3.0],
        "x": [None, None, dt.date(2024, 3, 4)],
        "y": [None, True, None],
    }


@pytest.mark.parametrize("values", [["x"], [Decimal("0.1")], [2**53 + 1]])
def test_files_whose_types_do_not_merge_exactly_are_refused(files, values):
    files.save(parquet({"v": [0.5]}), "a.parquet")
    files.save(parquet({"v": values}), "b.parquet")
    with pytest.raises(UnreadableFile, match="b.parquet.*separately"):
        files.load(files.folder)


@pytest.mark.parametrize("content", ["id\n", "[]", parquet({"id": pa.array([], pa.int32())})], ids=range(3))
def test_no_rows_still_give_a_schema(files, content):
    table = files.read(content, {"id": pa.int32()}, name="part-0")
    assert (len(table), table.schema) == (0, pa.schema({"id": pa.int32()}))


def test_sparks_far_timestamps_do_not_wrap_round(files):
    far = [dt.datetime(9999, 12, 31)]
    assert files.read(parquet({"t": far}, use_deprecated_int96_timestamps=True))["t"].to_pylist() == far


def test_a_damaged_length_in_avro_is_refused(files):
    assert "cannot be read" in files.refusal(b"Obj\x01\x02" + b"\x80" * 8 + b"\x02")


def test_avro_types(files):
    point = {"type": "record", "name": "point", "fields": [{"name": "x", "type": ["int", "long"]}]}
    fields = {
        "money": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
        "at": {"type": "long", "logicalType": "timestamp-millis"},
        "local": {"type": "long", "logicalType": "local-timestamp-micros"},
        "clock": {"type": "int", "logicalType": "time-millis"},
        "id": {"type": "string", "logicalType": "uuid"},
        "suit": {"type": "enum", "name": "suit", "symbols": ["hearts"]},
        "start": point,
        "path": {"type": "map", "values": {"type": "array", "items": "point"}},
    }
    row = {
        "money": Decimal("1.50"),
        "at": dt.datetime(2024, 3, 4, tzinfo=dt.UTC),
        "local": dt.datetime(2024, 3, 4),
        "clock": dt.time(9, 30),
        "id": str(uuid.UUID(int=1)),
        "suit": "hearts",
        "start": {"x": 1},
        "path": {"a": [{"x": 2**40}]},
    }
    assert files.read(avro(fields, [row])).to_pylist() == [row | {"path": list(row["path"].items())}]
    assert "union of int32 and string" in files.refusal(avro({"v": ["int", "string"]}, []))
    assert "contains itself" in files.refusal(avro({"next": ["null", "r"]}, []))


class TestJson:
    def test_numbers_keep_their_digits(self, files):
        schema = {"d": pa.decimal128(38, 18), "s": pa.string(), "f": pa.float64()}
        table = files.read('{"d": 1234567890.123456789012345678, "s": 1.10, "f": 1.234}', schema, decimal=",")
        assert table.to_pylist() == [{"d": Decimal("1234567890.123456789012345678"), "s": "1.10", "f": 1.234}]

    def test_strings_stay_strings_and_mixed_values_become_text(self, files):
        table = files.read('{"a": "12", "b": 1.50, "c": {}}\n{"a": "NA", "b": {"k": [1e2]}}')
        assert table.to_pydict() == {"a": ["12", "NA"], "b": ["1.50", '{"k":[1e2]}'], "c": ["{}", None]}

    def test_a_struct_gains_the_keys_that_the_table_lacks(self, files):
        table = files.read('{"s": [{"A": "1", "new": true}]}', {"s": pa.list_(pa.struct({"a": pa.int32()}))})
        assert table.to_pylist() == [{"s": [{"a": 1, "new": True}]}]

    @pytest.mark.usefixtures("small_blocks")
    @pytest.mark.parametrize(
        ("bad", "words"),
        [
            ('{"a": [1, "x"]}', "column 'a[]': 'x' is not a number"),
            ('{"a": [1, 2.5]}', "column 'a[]': 2.5 does not fit"),
            ('{"a": [1, 3000000000]}', "column 'a[]': 3000000000 does not fit"),
            ('{"a": 1}', "not a JSON array"),
            ('{"a": [1], "a": [2]}', "'a' appears twice"),
            ('{"a": [1],}', "not valid JSON"),
            ('{"a": [1], "s": "\\ud800"}', "surrogate"),
            ('{"a": [1], "s": "\\udc00"}', "surrogate"),
            ('{"\\ud800": 1}', "surrogate"),
            ("null", "expected '{'"),
            ('{"a":' + "[" * 64 + "]" * 64 + "}", "limit of 64"),
            ('{"a":' + "[" * 5000, "limit of 64"),
            ('{"a":' + "[" * 100, "limit of 64"),
            ('{"s": "\\"' + "[" * 100 + '", "a": [1],}', "not valid JSON"),
        ],
        ids=range(14),
    )
    def test_a_bad_record_is_refused_with_its_line(self, files, bad, words):
        good = '{"a": [1], "s": "x"}\n' * 50
        message = files.refusal(f"{good}{bad}\n{good}", {"a": pa.list_(pa.int32())}, name="data.jsonl")
        assert "line 51" in message
        assert words in message

    def test_a_record_beyond_the_limit_is_refused(self, files):
        assert "limit of 16 MiB" in files.refusal('{"a": "' + "x" * (17 << 20) + '"}')


class TestExcel:
    @pytest.mark.usefixtures("small_blocks")
    def test_cells_as_the_sheet_shows_them(self, files):
        day, moment = dt.date(2024, 3, 4), dt.datetime(2024, 3, 4, 10, 11, 12)
        row = [None, 123, 0.1 + 0.2, day, moment, dt.time(9, 30), True]
        rows = [["Sales"], [], [None, "zip", "price", "day", "at", "clock", "ok"], *[row] * 20]
        table = files.read(workbook([("B4", "00000")], notes=[["Read me"]], data=rows), {"price": pa.decimal128(9, 2)})
        assert len(table) == 20
        assert list(table.to_pylist()[0].values()) == ["00123", Decimal("0.30"), *row[3:]]

    def test_two_tables_need_a_choice(self, files):
        content = workbook(a=[["x", "y"], [1, 2]], b=[["p", "q"], [3, 4]])
        assert "Set sheet" in files.refusal(content)
        assert "Did you mean 'b'" in files.refusal(content, sheet="B")
        assert files.read(content, sheet="b").to_pylist() == [{"p": 3, "q": 4}]
        assert files.read(content, {"p": pa.int32(), "q": pa.int32()}).to_pylist() == [{"p": 3, "q": 4}]

    @pytest.mark.parametrize(("cell", "words"), [("=1+1", "no saved result"), ("#DIV/0!", "column 'y'")])
    def test_a_cell_without_a_value_is_refused(self, files, cell, words):
        message = files.refusal(workbook(a=[["x", "y"], [1, 2], [1, cell]]), {"y": pa.int32()})
        assert "sheet 'a', line 3" in message
        assert words in message
