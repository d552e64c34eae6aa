"""PostgreSQL's logical replication messages, version 1, as the events that Debezium makes of them."""

import base64
import io
import json
from decimal import Decimal

import psycopg

UNAVAILABLE = "__debezium_unavailable_value"
_PARSERS = {20: int, 23: int, 25: str, 1700: Decimal}  # by the type's OID
_PRICE = {
    "field": "price",
    "type": "bytes",
    "name": "org.apache.kafka.connect.data.Decimal",
    "parameters": {"scale": "2"},
}
_PLAIN = {"id": "int64", "quantity": "int32", "note": "string", "doc": "string"}
_ROW = {"type": "struct", "fields": [_PRICE, *({"field": name, "type": kind} for name, kind in _PLAIN.items())]}
_ENVELOPE = {"type": "struct", "fields": [_ROW | {"field": "before"}, _ROW | {"field": "after"}]}


def number_of(lsn):
    high, low = lsn.split("/")
    return int(high, 16) << 32 | int(low, 16)


def text_of(lsn):
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


def open_slot(uri):
    """Starts the capture of the table `orders`, and returns the rows that it had then, as a snapshot's events."""
    with (
        psycopg.connect(uri, autocommit=True, replication="database") as sender,
        psycopg.connect(uri, row_factory=psycopg.rows.dict_row) as reader,
    ):
        _, lsn, snapshot, _ = sender.execute("CREATE_REPLICATION_SLOT feed LOGICAL pgoutput EXPORT_SNAPSHOT").fetchone()
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute(f"SET TRANSACTION SNAPSHOT '{snapshot}'")
        return [_event("r", None, row, None, number_of(lsn)) for row in reader.execute("SELECT * FROM orders")]


def transactions(database, previous_commit):
    """Each that the slot still holds, as the LSN of its end and its events."""
    peek = "pg_logical_slot_peek_binary_changes('feed', NULL, NULL, 'proto_version', '1', 'publication_names', 'feed')"
    events = []
    for lsn, data in database.execute(f"SELECT lsn::text, data FROM {peek}").fetchall():
        message, lsn = _Message(data), number_of(lsn)
        kind = message.read(1)
        if kind == b"R":
            columns = message.relation()
        elif kind == b"C":
            yield lsn, events
            previous_commit, events = lsn, []
        elif kind != b"B":
            for operation, before, after in _changes(kind, *message.tuples(columns)):
                events += [_event(operation, before, after, previous_commit, lsn), *[None] * (operation == "d")]


def _changes(kind, old, new):
    if kind == b"D":
        return [("d", old, None)]
    if kind == b"I":
        return [("c", None, new)]
    assert kind == b"U"
    new |= {name: value for name, value in (old or {}).items() if new[name] == UNAVAILABLE and value is not None}
    return [("d", old, None), ("c", None, new)] if old and old["id"] != new["id"] else [("u", old, new)]


def _event(operation, before, after, previous_commit, lsn):
    sequence = json.dumps([previous_commit and str(previous_commit), str(lsn)])
    source = {"connector": "postgresql", "schema": "public", "table": "orders", "lsn": lsn, "sequence": sequence}
    payload = {"before": before, "after": after, "source": source, "op": operation}
    return json.dumps({"schema": _ENVELOPE, "payload": payload}, default=_cents).encode()


def _cents(price):
    return base64.b64encode(int(price * 100).to_bytes(4, "big", signed=True)).decode()


class _Message(io.BytesIO):
    def integer(self, size):
        return int.from_bytes(self.read(size), "big")

    def string(self):
        return b"".join(iter(lambda: self.read(1), b"\0")).decode()

    def relation(self):
        """Each column's type, by its name."""
        _id, _namespace, _name, _identity = self.integer(4), self.string(), self.string(), self.read(1)
        described = [(self.read(1), self.string(), self.integer(4), self.read(4)) for _ in range(self.integer(2))]
        return {name: kind for _flags, name, kind, _modifier in described}

    def tuples(self, columns):
        """The old row, or only its key, and the new one. Either may be None."""
        found, _id = {}, self.integer(4)
        while part := self.read(1):
            assert self.integer(2) == len(columns)
            found[part] = {name: self.value(kind) for name, kind in columns.items()}
        return found.get(b"O") or found.get(b"K"), found.get(b"N")

    def value(self, kind):
        if (form := self.read(1)) != b"t":
            return {b"n": None, b"u": UNAVAILABLE}[form]
        return _PARSERS[kind](self.read(self.integer(4)).decode())
