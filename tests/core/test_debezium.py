"""Debezium's events as rows. tests/wide/debezium checks the same against the real connector."""

import base64
import itertools
import json
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidArgument, InvalidRows, UnsupportedFeature
from iceberg_orchestrate.ingest.debezium import unwrap_debezium
from iceberg_orchestrate.spec.arrow_versions import UUID
from tests.support import pyiceberg_rows, rows

MERGE = {"on": ["id"], "order_by": "_lsn", "delete_when": "_op = 'd'", "exclude": ["_op"]}
GAP = "__debezium_unavailable_value"
TIME, CONNECT = "io.debezium.time.", "org.apache.kafka.connect.data."


def postgres(lsn=10, committed=None, **more):
    sequence = json.dumps([committed and str(committed), lsn and str(lsn)])
    return {"connector": "postgresql", "table": "t", "lsn": lsn, "sequence": sequence} | more


def event(op, source=None, **values):
    sides = {"before": values, "after": None} if op == "d" else {"before": None, "after": values}
    return {"op": op, "source": source or postgres(), **sides}


def with_schema(change, **fields):
    row = {"type": "struct", "fields": [{"field": name, **schema} for name, schema in fields.items()]}
    schema = {"type": "struct", "fields": [{"field": "before", **row}, {"field": "after", **row}]}
    return json.dumps({"schema": schema, "payload": change})


def named(name, kind="int64", **parameters):
    return {"type": kind, "name": name, "parameters": parameters}


def b64(raw):
    return base64.b64encode(raw).decode()


def test_every_form_of_a_message_gives_the_same_row():
    change = event("c", postgres(255, 16), id=1, payload=None)
    forms = [change, json.dumps(change), json.dumps(change).encode(), {"schema": None, "payload": change}]
    forms += [with_schema(change, id={"type": "int32"}), memoryview(forms[2])]
    row = {"id": 1, "payload": None, "_lsn": "00000000000000FF-00000000000000FF", "_op": "c"}
    assert list(unwrap_debezium(forms)) == [row] * 6


def test_messages_that_change_no_row_are_passed_over():
    others = [None, b"", "null", {"schema": None, "payload": None}, {"ts_ms": 1}, {"payload": {"ts_ms": 1}}]
    others += [{"status": "BEGIN", "id": "7:1", "event_count": None}, {"op": "m", "source": {}, "message": {}}]
    others += [{"source": {}, "databaseName": "shop", "ddl": "CREATE TABLE t (id int)", "tableChanges": []}]
    assert [row["id"] for row in unwrap_debezium([*others, event("d", id=4)])] == [4]


def test_events_are_read_as_rows_are_asked_for():
    assert next(unwrap_debezium(event("c", id=n) for n in itertools.count()))["id"] == 0


def mysql(file, pos, row):
    return {"connector": "mysql", "file": f"mysql.bin.{file:06}", "pos": pos, "row": row}


def sqlserver(commit, change, serial):
    commit, change = (lsn and f"00000027:{lsn:08x}:0005" for lsn in (commit, change))
    return {"connector": "sqlserver", "commit_lsn": commit, "change_lsn": change, "event_serial_no": serial}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param([("r", postgres(100)), ("u", postgres(90))], id="open during the snapshot"),
        pytest.param([("d", postgres(300, 100)), ("c", postgres(200, 400))], id="logged before it waited"),
        pytest.param([("c", postgres(15, 400)), ("u", postgres(16, 400)), ("u", postgres(401, 400))], id="together"),
        pytest.param([("u", postgres(300, 100)), ("u", postgres(500))], id="offsets were reset"),
        pytest.param(
            [("u", postgres(300, 100)), ("r", postgres(450, 400) | {"lsn": None}), ("u", postgres(350, 400))],
            id="incremental snapshot",
        ),
        pytest.param([("c", postgres(9, sequence=None)), ("u", postgres(2**63, sequence=None))], id="no sequence"),
        pytest.param(
            [("r", mysql(9, 4, 0)), *(("u", mysql(*at)) for at in [(9, 4, 0), (9, 4, 1), (9, 99, 0), (10**6, 4, 0)])],
            id="mysql",
        ),
        pytest.param(
            [("r", sqlserver(9, None, None)), *(("u", sqlserver(*at)) for at in [(16, 8, 1), (16, 8, 2), (17, 7, 1)])],
            id="sqlserver",
        ),
    ],
)
def test_positions_sort_in_commit_order(changes):
    positions = [row["_lsn"] for row in unwrap_debezium(event(op, source, id=1) for op, source in changes)]
    assert positions == sorted(set(positions))


@pytest.mark.parametrize(
    "value",
    [
        *(GAP, GAP.encode(), b64(GAP.encode()), [GAP], [b64(GAP.encode())], list(GAP.encode()), {GAP: GAP}),
        *(f'{{"{GAP}":"{GAP}"}}', ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]),
    ],
)
def test_a_placeholder_is_left_out_in_each_form(value):
    (row,) = unwrap_debezium([event("u", id=1, doc=value, near=[GAP, "a"], text=GAP + " ", nothing=None)])
    assert list(row) == ["id", "near", "text", "nothing", "_lsn", "_op"]


@pytest.mark.parametrize(("setting", "value"), [("n/a", "n/a"), ("hex:ff01", "/wE="), ("hex:ff01", [-1, 1])])
def test_a_configured_placeholder_replaces_the_usual_one(setting, value):
    (row,) = unwrap_debezium([event("u", id=1, doc=value, kept=GAP)], unavailable_value=setting)
    assert ("doc" in row, row["kept"]) == (False, GAP)


MOMENT = datetime(1969, 12, 31, 23, 59, 59, 999000)
VALUES = [
    (named(TIME + "Date"), -1, date(1969, 12, 31)),
    (named(CONNECT + "Date"), 1, date(1970, 1, 2)),
    (named(TIME + "IsoDate"), "2026-03-01Z", date(2026, 3, 1)),
    (named(TIME + "Time"), 1001, time(0, 0, 1, 1000)),
    (named(CONNECT + "Time"), 1001, time(0, 0, 1, 1000)),
    (named(TIME + "MicroTime"), 86_399_999_999, time.max),
    (named(TIME + "NanoTime"), 2000, time(0, 0, 0, 2)),
    (named(TIME + "IsoTime"), "01:02:03.5Z", time(1, 2, 3, 500_000)),
    (named(TIME + "Timestamp"), -1, MOMENT),
    (named(CONNECT + "Timestamp"), -1, MOMENT),
    (named(TIME + "MicroTimestamp"), -1000, MOMENT),
    (named(TIME + "NanoTimestamp"), -1_000_000, MOMENT),
    (named(TIME + "NanoTimestamp"), -1, pa.scalar(-1, pa.timestamp("ns"))),
    (named(TIME + "IsoTimestamp"), "1969-12-31T23:59:59.999Z", MOMENT),
    (named(TIME + "ZonedTimestamp"), "1970-01-01T00:59:59.999+01:00", MOMENT.replace(tzinfo=UTC)),
    (named(TIME + "ZonedTimestamp"), "1970-01-01T01:00:00.0000012+01:00", pa.scalar(1200, pa.timestamp("ns", "UTC"))),
    (named(CONNECT + "Decimal", scale="2"), b64(b"\xff\x6a"), Decimal("-1.50")),
    (named(CONNECT + "Decimal", scale="9"), b64((10**37 + 1).to_bytes(16)), Decimal(f"{10**28}.000000001")),
    (named("io.debezium.data.VariableScaleDecimal"), {"scale": 3, "value": "BNI="}, Decimal("1.234")),
    (named("io.debezium.data.Uuid"), str(uuid.UUID(int=5)), uuid.UUID(int=5)),
    (named("io.debezium.data.Json", "string"), '{"a": 1}', '{"a": 1}'),
    ({"type": "bytes"}, "/wA=", b"\xff\0"),
    ({"type": "double"}, "-Infinity", float("-inf")),
    ({"type": "float"}, 1.1, np.float32(1.1)),
    ({"type": "array", "items": named(TIME + "Date")}, [0, None], [date(1970, 1, 1), None]),
    ({"type": "map", "keys": {"type": "string"}, "values": {"type": "bytes"}}, {"a": "AA=="}, {"a": b"\0"}),
    ({"type": "map", "keys": {"type": "int32"}, "values": {"type": "string"}}, [[1, None]], {1: None}),
    ({"type": "struct", "fields": [{"field": "wkb", "type": "bytes"}]}, {"wkb": "AA=="}, {"wkb": b"\0"}),
]


def test_values_are_decoded_by_the_schema_of_their_own_message():
    found = unwrap_debezium(with_schema(event("c", v=value, w=None), v=kind, w=kind) for kind, value, _ in VALUES)
    assert [(row["v"], type(row["v"]), row["w"]) for row in found] == [(v, type(v), None) for _, _, v in VALUES]


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (b"\0\0\0\0\x01avro", InvalidRows, "is not JSON"),
        ("[1]", InvalidRows, "is a list"),
        ({"id": 1, "status": "END", "ts_ms": 5}, InvalidRows, "ExtractNewRecordState"),
        ({"op": "c", "after": {"id": 1}}, InvalidRows, "lacks 'op' or 'source'"),
        (event("x", id=1), InvalidRows, "unknown operation 'x'"),
        (event("t"), UnsupportedFeature, "is a truncate"),
        (event("d"), InvalidRows, "no row in 'before'"),
        (event("c", id=1, _op="x"), InvalidRows, "has a column '_op'"),
        (event("c", id=1, doc=GAP), InvalidRows, "without the value of 'doc'"),
        (event("c", postgres(None), id=1), InvalidRows, "no position"),
        (event("c", postgres(table="other"), id=1), InvalidRows, "is of the table other"),
        (event("c", postgres(connector="oracle"), id=1), UnsupportedFeature, "'oracle', whose order is not known"),
        ({"schema": {"type": "struct"}, "payload": event("c", id=1)}, InvalidRows, "malformed envelope"),
        (with_schema(event("c", v=9223372036825200000), v=named(TIME + "MicroTimestamp")), InvalidRows, "of 'v'"),
        (with_schema(event("c", v=2**63 - 1), v=named(TIME + "NanoTimestamp")), InvalidRows, "infinite"),
        (with_schema(event("c", v=86_400_000), v=named(TIME + "Time")), InvalidRows, "within one day"),
        (with_schema(event("c", v=1.5), v=named(CONNECT + "Decimal", scale="2")), InvalidRows, "decimal.format"),
    ],
)
def test_a_bad_event_is_named(bad, error, words):
    with pytest.raises(error, match=f"^Debezium event 3 .*{words}"):
        list(unwrap_debezium([event("c", id=1), None, bad]))


def test_bad_arguments_are_refused_at_once():
    for events in (event("c", id=1), "{}", None):
        with pytest.raises(InvalidArgument, match="Put it in a list"):
            unwrap_debezium(events)
    for setting in ("", "hex:zz", None):
        with pytest.raises(InvalidArgument, match="unavailable_value"):
            unwrap_debezium([], unavailable_value=setting)


@pytest.mark.parametrize("size", [1, 2, 10])
def test_a_merge_keeps_unchanged_values_and_takes_no_filler(catalog, size):
    fields = {"id": {"type": "int64"}, "token": named("io.debezium.data.Uuid"), "doc": {"type": "string"}}
    one, two = uuid.UUID(int=1), uuid.UUID(int=2)
    changes = [
        event("r", postgres(5), id=1, token=str(one), doc="long"),
        event("c", postgres(1), id=2, token=str(one), doc="other"),
        event("u", postgres(2), id=1, token=str(two), doc=GAP),
        event("d", postgres(3), id=2, token="", doc=None),
        {"ts_ms": 1},
    ]
    messages = [with_schema(change, **fields) for change in changes]
    required = [pa.field("id", pa.int64(), False), pa.field("token", UUID, False)]
    table = catalog.create_table("db.t", pa.schema([*required, ("doc", pa.string()), ("_lsn", pa.string())]))
    for start in range(0, len(messages), size):
        table.merge(unwrap_debezium(messages[start : start + size]), **MERGE)
    assert rows(pyiceberg_rows(table), "id", "token", "doc") == [(1, two, "long")]
