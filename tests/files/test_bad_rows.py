import datetime as dt
import gzip
import json
import random
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate.errors import InvalidArgument, UnreadableFile
from iceberg_orchestrate.files import ReadOptions, reader
from iceberg_orchestrate.files.reader import read_tallied
from iceberg_orchestrate.files.sources import resolve

ID = pa.field("id", pa.int32(), nullable=False)
TABLE = pa.schema([ID, ("name", pa.string()), ("amount", pa.decimal128(6, 2)), ("day", pa.date32())])
SMALL = pa.schema([ID, ("name", pa.string()), ("n", pa.int64())])


class Told:
    def __init__(self):
        self.passes = 0

    def begin(self):
        self.passes, self.rows, self.pieces = self.passes + 1, {}, []

    def good(self, file, rows):
        self.rows[file] = self.rows.get(file, 0) + rows

    def bad(self, rows):
        self.pieces.append(list(rows))

    @property
    def faults(self):
        return [(row.line, row.text, row.reason) for piece in self.pieces for row in piece]


def batches(path, schema, told, *, sets_aside=True, file_column=None, **options):
    found = resolve(path, None)
    return read_tallied(found, schema, ReadOptions(**options), told, sets_aside=sets_aside, file_column=file_column)


@pytest.fixture
def sift(files):
    def read(content, schema=SMALL, name="data.csv", **options):
        told, path = Told(), files.save(content, name)
        table = pa.Table.from_batches(batches(path, schema, told, **options))
        table.validate(full=True)
        assert sum(told.rows.values()) == len(table)
        assert {row.file for piece in told.pieces for row in piece} <= {str(path)}
        return table, told.faults

    return read


def ids(table):
    return table["id"].to_pylist()


BAD_CSV = {
    "7,b": "The row has 2 fields, not 4.",
    "7,b,1.25,2024-01-01,more": "The row has 5 fields, not 4.",
    '7,"b\nc"': "The row has 2 fields, not 4.",
    'x,"b\nc",1.25,2024-01-01': "In column 'id', 'x' is not a number.",
    ",b,1.25,2024-01-01": "In column 'id', a missing value is not allowed, because the column is required.",
    "2147483648,b,,": "In column 'id', '2147483648' does not fit the column's type, int32, without loss.",
    "7.5,b,,": "In column 'id', '7.5' does not fit the column's type, int32, without loss.",
    "7,b,1.2345,": "In column 'amount', '1.2345' does not fit the column's type, decimal128(6, 2), without loss.",
    "7,b,1.255,": "In column 'amount', '1.255' does not fit the column's type, decimal128(6, 2), without loss.",
    "7,b,,2024-02-30": "In column 'day', '2024-02-30' is not a date in a known spelling.",
    '7,"12" pipe",1.25,2024-01-01': "Field 2 has text after its closing quote.",
}
BAD_JSON = {
    '{"id": 7, "name": "b': "The line is not valid JSON (Unterminated string).",
    '{"id":': "The line is not valid JSON (Expecting value).",
    "oops": "The line is not valid JSON (Expecting value).",
    "[1, 2]": "The line is not a JSON object.",
    '"text"': "The line is not a JSON object.",
    '{"id": 7} {"id"': "The line has more after its JSON value.",
    '{"id": 7, "id": 8}': "The line is not valid JSON (the key 'id' appears twice).",
    '{"other": 1.5, "id": "x"}': "In column 'id', 'x' is not a number.",
    '{"name": "b"}': "In column 'id', a missing value is not allowed, because the column is required.",
    '{"id": null}': "In column 'id', a missing value is not allowed, because the column is required.",
    '{"id": 2147483648, "new": 0.5}': "In column 'id', 2147483648 does not fit the column's type, int32, without loss.",
    '{"id": 7, "amount": 1.255}': (
        "In column 'amount', 1.255 does not fit the column's type, decimal128(6, 2), without loss."
    ),
}


@pytest.mark.parametrize("at", [0, 1, 2])
class TestEachKind:
    @pytest.mark.parametrize("bad", BAD_CSV)
    def test_csv(self, sift, bad, at):
        rows = ["1,a,1.25,2024-01-01", "2,c,2.50,2024-01-02"]
        table, faults = sift("\n".join(["id,name,amount,day", *rows[:at], bad, *rows[at:]]), TABLE)
        assert table["amount"].to_pylist() == [Decimal("1.25"), Decimal("2.50")]
        assert faults == [(at + 2, bad, BAD_CSV[bad])]

    @pytest.mark.parametrize("bad", BAD_JSON)
    def test_json_lines(self, sift, bad, at):
        rows = ['{"id": 1}', '{"id": 2}']
        table, faults = sift("\n".join([*rows[:at], bad, *rows[at:]]), TABLE, "data.jsonl")
        assert table.to_pydict() == {"id": [1, 2]}
        assert faults == [(at + 1, bad, BAD_JSON[bad])]


class TestText:
    @pytest.mark.parametrize("encode", [str.encode, lambda t: t.encode("utf-16"), lambda t: t.encode("utf-8-sig")])
    @pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
    @pytest.mark.parametrize("pack", [bytes, gzip.compress])
    def test_lines_are_those_of_the_file(self, sift, encode, end, pack):
        lines = ["# note", "", "id,name,n", '1,"a', 'é",1', "", "2,é", "x,c,3", "4,d,4", "end of report"]
        table, faults = sift(pack(encode(end.join(lines))), header_line=3, footer_rows=1)
        assert ids(table) == [1, 4]
        assert [fault[:2] for fault in faults] == [(7, "2,é"), (8, "x,c,3")]

    @pytest.mark.parametrize(("name", "content"), [("a.csv", "id,name,n\n1\nx,b,2\n"), ("a.jsonl", '1\n{"id":"x"}')])
    def test_every_row_may_be_bad(self, sift, name, content):
        table, faults = sift(content, name=name)
        assert (len(table), table.column_names, len(faults)) == (0, SMALL.names, 2)

    def test_undecodable_bytes(self, sift):
        table, faults = sift("id,name,n\n1,é,1\n".encode() + b"2,\xff,2\n3,c,3\n")
        assert table["name"].to_pylist() == ["é", "c"]
        assert faults == [(3, r"2,\xff,2", "The row has bytes that are not UTF-8.")]
        table, faults = sift(b'{"id":1}\n{"id":2,"name":"\xc3', name="a.jsonl", encoding="utf-8")
        assert (ids(table), faults) == ([1], [(2, r'{"id":2,"name":"\xc3', "The row has bytes that are not UTF-8.")])

    def test_an_unclosed_quote_takes_only_its_own_line(self, sift):
        table, faults = sift('id,name,n\n1,"a,1\n2,b,2\n3,"c",3\n4,"d,4\n')
        assert ids(table) == [2, 3]
        assert [fault[:2] for fault in faults] == [(2, '1,"a,1'), (5, '4,"d,4')]

    def test_a_record_of_an_array_is_given_as_written(self, sift):
        table, faults = sift('[\n {"id": 1},\n {"id":\n  "x"},\n {"id": 3}\n]', name="a.json")
        assert (ids(table), faults) == ([1, 3], [(3, '{"id":\n  "x"}', "In column 'id', 'x' is not a number.")])

    def test_a_nested_value_is_named_and_structs_still_gain_keys(self, sift):
        schema = pa.schema([("s", pa.struct([("a", pa.list_(pa.int64()))]))])
        table, faults = sift('{"s":{"a":[1],"b":2}}\n{"s":{"a":[1,"x"],"c":2}}', schema, "a.jsonl")
        assert table.to_pylist() == [{"s": {"a": [1], "b": 2}}]
        assert [fault[2] for fault in faults] == ["In column 's.a[]', 'x' is not a number."]

    def test_excel(self, files):
        book, told = openpyxl.Workbook(), Told()
        for row in [SMALL.names, [1, "a", 1], ["x", "b", 2.5], [], [3, "c", 3, "more"], [4, "d"]]:
            book.active.append(row)
        book.save(files.folder / "a.xlsx")
        assert ids(pa.Table.from_batches(batches(files.folder, SMALL, told))) == [1, 4]
        assert told.faults == [
            (3, '["x","b",2.5]', "In column 'id', 'x' is not a number."),
            (5, '[3,"c",3,"more"]', "The row has 4 fields, not 3."),
        ]


class TestBadRowsHaveNoSay:
    def test_in_the_type_of_a_new_column(self, sift):
        table, faults = sift("id,new,\n1,5,\nx,text,\n2,6,\n")
        assert (table.to_pydict(), len(faults)) == ({"id": [1, 2], "new": [5, 6]}, 1)

    def test_in_the_date_order(self, sift):
        table, _ = sift("id,day\nx,13/01/2024\n1,01/02/2024\n2,01/13/2024\n", TABLE)
        assert table["day"].to_pylist() == [dt.date(2024, 1, 2), dt.date(2024, 1, 13)]
        with pytest.raises(UnreadableFile, match="line 3.*day or the month first"):
            sift("id,day\nx,13/01/2024\n1,01/02/2024\n", TABLE)

    def test_in_the_decimal_mark(self, sift):
        table, _ = sift("id;v\nx;1.5\n1;1.234\n2;2,5\n", pa.schema([ID, ("v", pa.float64())]))
        assert table["v"].to_pylist() == [1234, 2.5]

    @pytest.mark.parametrize("bad", ["x,b,2", "2,b"])
    def test_in_whether_a_quoted_empty_cell_is_null(self, sift, bad):
        table, _ = sift(f'"id","name","n"\n{bad}\n"1","","1"\n')
        assert table["name"].to_pylist() == [None]

    def test_in_whether_only_some_cells_are_quoted(self, sift):
        table, _ = sift('id,name,n\n1,"a"b,1\n2,"",2\n')
        assert table["name"].to_pylist() == [""]

    @pytest.mark.parametrize(("content", "name"), [("x,b,1\n1, a, 1\n", "a"), ("x, b, 1\n1, a,1\n", " a")])
    def test_in_whether_a_headerless_file_is_padded(self, sift, content, name):
        assert sift(content, header_line=0)[0]["name"].to_pylist() == [name]

    def test_a_required_key_that_comes_late_is_asked_of_every_row(self, sift, small_blocks):
        table, faults = sift('{"name": "a"}\n' * 50 + '{"id": 1}\n', name="a.jsonl")
        assert (table.to_pydict(), len(faults)) == ({"id": [1]}, 50)


@pytest.mark.parametrize(
    ("name", "content", "schema", "message"),
    [
        ("a.csv", "", SMALL, "is empty"),
        ("a.csv", "<html>", SMALL, "HTML"),
        ("a.csv", "id,id\n1,2\n", SMALL, "two columns"),
        ("a.csv", "id,name,n\n1,a,1\nid,name,n\n", SMALL, "repeats the header"),
        ("a.csv", 'id,n,name\n1,1,"cut\n2,2,short\n', SMALL, "never closed"),
        ("a.csv", 'id,n,name\n1,1,"say "hi"\n2,2,inside\nthe end"\n', SMALL, "line 2: field 3"),
        ("a.csv", 'id,name,n\n1,"a,1\n2,b,2\n3,c,3"\n', SMALL, "line 2: the row has 2 fields"),
        ("a.csv", "name\na;b\nc;d\ne\n", SMALL, "2 fields, not 1"),
        ("a.csv", "Report,Monday\na,b,c\nd,e,f\n", None, "3 fields, not 2"),
        ("a.csv", "id,day\n1,13/01/2024\n2,01/13/2024\n", TABLE, "order dmy"),
        ("a.csv", 'id,amount\n1,"1,5"\n2,2.5\n', TABLE, "decimal mark"),
        ("a.csv", "id,amount\n1,1.255\n", TABLE, "does not fit"),
        ("a.csv", b"id,name,n\n1,\xc3\xa9,1\n2,\xe0\xe1\xe2 \xe3,2\n", SMALL, "not utf-8"),
        ("a.csv", b"\xef\xbb\xbfid,\xff\n1,2\n", SMALL, "header is not UTF-8"),
        ("a.jsonl", '{"id": 1}\n{"id": x, "list": [\n{"id": 2}\n]}\n', SMALL, "line 2"),
        ("a.jsonl", '{"id": x, "inner":\n{"id": 2}\n}\n', SMALL, "line 1"),
        ("a.json", '{\n "id": x,\n "inner":\n {"id": 2}\n', SMALL, "line 1"),
        ("a.json", '[{"id": 1},\n{"id": x},\n{"id": 2}\n]', SMALL, "line 2"),
    ],
)
def test_what_is_not_certain_fails_the_file(sift, name, content, schema, message):
    with pytest.raises(UnreadableFile, match=message):
        sift(content, schema, name)


class TestTally:
    def test_a_bad_row_raises_unless_it_is_set_aside(self, sift):
        with pytest.raises(UnreadableFile, match="line 2, column 'id': 'x' is not a number"):
            sift("id\nx\n", sets_aside=False)

    def test_each_write_starts_again_and_pieces_are_bounded(self, files, monkeypatch):
        monkeypatch.setattr(reader, "TOLD_ROWS", 2)
        told = Told()
        data = batches(files.save("id,new\n1,a\nx,b\ny,c\nz,d\n"), SMALL, told)
        for passes in (1, 2):
            assert sum(len(batch) for batch, _ in data.for_write(SMALL, with_absent=False)) == 1
            assert (told.passes, list(map(len, told.pieces))) == (passes, [2, 1])

    @pytest.mark.parametrize("method", ["begin", "good", "bad"])
    def test_its_exceptions_pass_through(self, files, method):
        told = Told()
        setattr(told, method, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            list(batches(files.save("id\n1\nx\n"), SMALL, told))

    def test_a_merge_knows_what_the_remaining_rows_leave_out(self, files):
        lines = ['{"id": "x"}', '{"id": 1, "n": null}', "oops", '{"id": 2}', '{"id": null}', '{"n": 3}']
        told, path = Told(), files.save("\n".join(lines) + "\n", "a.jsonl")
        ((batch, absent),) = batches(path, SMALL, told, file_column="file").for_write(SMALL, with_absent=True)
        assert batch.to_pydict() == {"id": [1, 2, None], "n": [None, None, 3], "file": [str(path)] * 3}
        assert {key: mask.tolist() for key, mask in absent.items()} == {("id",): [0, 0, 1], ("n",): [0, 1, 0]}
        assert [fault[0] for fault in told.faults] == [1, 3, 5]


class TestFileColumn:
    def test_every_format_gets_it_and_a_headerless_file_need_not_give_it(self, files):
        first, second, told = files.save("1,a,1\n", "a.csv"), files.folder / "b.parquet", Told()
        pq.write_table(pa.table({"id": pa.array([2, 3], pa.int32())}), second)
        schema = SMALL.insert(1, pa.field("file", pa.string()))
        table = pa.Table.from_batches(batches(files.folder, schema, told, file_column="file", header_line=0))
        assert table["file"].to_pylist() == [str(first), str(second), str(second)]
        assert told.rows == {str(first): 1, str(second): 2}

    @pytest.mark.parametrize(("name", "content"), [("a.csv", "id,From File\n1,a\n"), ("fromfile=a/a.csv", "id\n1\n")])
    def test_a_file_that_has_its_name_is_refused(self, sift, name, content):
        with pytest.raises(InvalidArgument, match="Set file_column"):
            sift(content, name=name, file_column="from_file")


def good_csv(rng, number):
    name = rng.choice(["a", "é", '"b,c"', '"d\ne"', '"say ""hi"""', ""])
    return f"{number},{name},{rng.randrange(999)}.25,{rng.choice(['2024-01-31', '01/13/2024', '02/03/2024', ''])}"


def good_json(rng, number):
    record = {"id": number, "name": rng.choice(["a", "é", None]), "amount": 1.25, "new": number, "day": "2024-01-31"}
    return json.dumps({key: value for key, value in record.items() if key == "id" or rng.random() < 0.9})


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_bad_rows_change_nothing_for_the_others(files, sift, small_blocks, name, seed):
    rng = random.Random(seed)
    is_csv, end = name == "a.csv", rng.choice(["\n", "\r\n"])
    make, kinds = (good_csv, BAD_CSV) if is_csv else (good_json, BAD_JSON)
    schema = TABLE.remove(1) if seed % 2 else TABLE  # with a new column, there is a pass to learn its type
    clean = ["id,name,amount,day", "0,a,1.25,01/13/2024"] if is_csv else []
    mixed, injected = list(clean), []
    for number in range(80):
        if rng.random() < 0.15:
            bad = rng.choice(list(kinds))
            injected.append((1 + sum(1 + row.count("\n") for row in mixed), bad, kinds[bad]))
            mixed.append(bad)
        else:
            clean.append(make(rng, number))
            mixed.append(clean[-1])
    table, faults = sift(end.join(mixed) + end, schema, name)
    assert table == files.read(end.join(clean) + end, schema, name)
    assert faults == injected
