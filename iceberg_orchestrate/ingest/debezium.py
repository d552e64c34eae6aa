"""Debezium's change events as rows for a merge."""

from __future__ import annotations

import base64
import hashlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from ..errors import InvalidArgument, InvalidRows, UnsupportedFeature
from .connect_types import Decoder, column_decoders
from .log_positions import position_of

Event = Mapping[str, Any] | str | bytes | None

_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def unwrap_debezium(
    events: Iterable[Event], *, unavailable_value: str = "__debezium_unavailable_value"
) -> Iterable[dict[str, Any]]:
    """Turn one table's Debezium change events into rows for `Table.merge`.

    Each row has two more columns. `_lsn` is text that sorts in the order of the database's commits. `_op` is "r" (read
    by a snapshot), "c", "u" or "d". A value that the event does not carry is left out of its row, so that the merge
    keeps the stored one. Messages that change no row are passed over.

    Args:
        events: The value of each message, as JSON text, bytes or a dict. They are read as the merge needs them.
        unavailable_value: The connector's `unavailable.value.placeholder`.

    Raises:
        InvalidRows: An event is malformed, or is of a second table.
        UnsupportedFeature: An event is a truncate, or its connector is not PostgreSQL, MySQL, MariaDB or SQL Server.

    Example:
        >>> from iceberg_orchestrate import unwrap_debezium
        >>> source = {"connector": "postgresql", "table": "orders", "lsn": 10}
        >>> rows = unwrap_debezium([{"op": "c", "source": source, "after": {"id": 3}}])
        >>> columns = [{"name": "id", "type": "long"}, {"name": "_lsn", "type": "string"}]
        >>> mirror = catalog.create_table("shop.mirror", columns)
        >>> mirror.merge(rows, on=["id"], order_by="_lsn", delete_when="_op = 'd'", exclude=["_op"]).added_rows
        1
    """
    if isinstance(events, str | bytes | Mapping) or not isinstance(events, Iterable):
        raise InvalidArgument(f"events is one {type(events).__name__}, not a series of events. Put it in a list.")
    rows = _Rows(events, _placeholder_test(unavailable_value))
    return iter(rows) if isinstance(events, Iterator) else rows


@dataclass(frozen=True, repr=False)
class _Rows:
    """A list of events is read again for a second try, which must not find it empty."""

    events: Iterable[Event]
    is_placeholder: Callable[[Any], bool]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return _rows(self.events, self.is_placeholder)


def _rows(events: Iterable[Event], is_placeholder: Callable[[Any], bool]) -> Iterator[dict[str, Any]]:
    table, last_schema = None, None
    decoders: Mapping[str, Decoder] = {}
    for number, event in enumerate(events, 1):
        try:
            schema, change = _opened(event)
            if change is None or _changes_no_row(change):
                continue
            _require_row_change(change)
            table = _same_table(table, change["source"])
            if schema != last_schema:
                last_schema, decoders = schema, column_decoders(schema) if schema else {}
            row = _row(change, decoders, is_placeholder)
        except (InvalidRows, UnsupportedFeature) as error:
            raise type(error)(f"Debezium event {number:,} {error}") from None
        except _MALFORMED as error:
            raise InvalidRows(
                f"Debezium event {number:,} has a malformed envelope ({error!r:.200}). Pass each message's value as "
                "the connector wrote it."
            ) from None
        yield row


def _opened(event: Event) -> tuple[Any, Mapping[str, Any] | None]:
    """The schema, if the event has one, and the payload, which a tombstone lacks."""
    message: Any = event
    if isinstance(event, str | bytes | bytearray | memoryview):
        try:
            message = orjson.loads(event) if len(event) else None
        except orjson.JSONDecodeError as error:
            raise InvalidRows(f"is not JSON ({error}). Decode Avro or Protobuf into a dict first.") from None
    schema = None
    if isinstance(message, Mapping) and "payload" in message and message.keys() <= {"schema", "payload"}:
        schema, message = message.get("schema"), message["payload"]
    if message is not None and not isinstance(message, Mapping):
        raise InvalidRows(f"is a {type(message).__name__}. Pass each message's value, as a dict or as JSON.")
    return schema, message


def _changes_no_row(change: Mapping[str, Any]) -> bool:
    if "op" in change:
        return bool(change["op"] == "m")
    is_heartbeat = "ts_ms" in change and change.keys() <= {"ts_ms", "ts_us", "ts_ns"}
    is_transaction = change.get("status") in ("BEGIN", "END") and "event_count" in change
    is_schema_change = "source" in change and "ddl" in change
    return is_heartbeat or is_transaction or is_schema_change


def _require_row_change(change: Mapping[str, Any]) -> None:
    if "op" not in change or not isinstance(change.get("source"), Mapping):
        raise InvalidRows(
            f"lacks 'op' or 'source': its keys are {list(change)!r:.200}. Pass each message's value with its envelope, "
            "without the ExtractNewRecordState transform."
        )
    if change["op"] == "t":
        raise UnsupportedFeature(
            "is a truncate, which a merge cannot apply. Merge the events before it, delete all the table's rows, and "
            "go on with the events after it."
        )
    if change["op"] not in ("r", "c", "u", "d"):
        raise InvalidRows(f"has the unknown operation {change['op']!r:.40}. Only r, c, u and d change a row.")


def _same_table(earlier: str | None, source: Mapping[str, Any]) -> str:
    """The keys of two tables would overwrite each other."""
    name = ".".join(filter(None, map(source.get, ("db", "schema", "table"))))
    if earlier not in (None, name):
        raise InvalidRows(f"is of the table {name}, and earlier ones are of {earlier}. Pass one table's events.")
    return name


def _row(
    change: Mapping[str, Any], decoders: Mapping[str, Decoder], is_placeholder: Callable[[Any], bool]
) -> dict[str, Any]:
    operation = change["op"]
    side = "before" if operation == "d" else "after"
    added = {"_lsn": position_of(change["source"], is_read=operation == "r"), "_op": operation}
    values = change.get(side)
    if not values or not isinstance(values, Mapping):
        raise InvalidRows(f"has no row in {side!r}. Give the source table a primary key or a replica identity.")
    if taken := added.keys() & values.keys():
        raise InvalidRows(f"has a column {min(taken)!r}, and that name is needed for the merge. Rename it first.")
    row = {}
    for name, value in values.items():
        if is_placeholder(value):
            if operation in ("r", "c"):
                raise InvalidRows(
                    f"creates a row without the value of {name!r}, as PostgreSQL does when a primary key changes, and "
                    "the new key has no stored value to keep. Put the value into this event, and set REPLICA IDENTITY "
                    "FULL on the source table."
                )
            continue
        try:
            row[name] = value if value is None or name not in decoders else decoders[name](value)
        except _MALFORMED as error:
            if operation != "d":  # beside its key, a delete has fillers, such as "" for a UUID
                raise InvalidRows(
                    f"has a value of {name!r} that cannot be stored ({error!s:.200}). Correct it in the event."
                ) from None
    return row | added


def _placeholder_test(setting: str) -> Callable[[Any], bool]:
    """Debezium gives the placeholder the type of its column."""
    try:
        raw = bytes.fromhex(setting[4:]) if setting.startswith("hex:") else setting.encode()
    except (AttributeError, TypeError, ValueError):
        raw = b""
    if not raw:
        raise InvalidArgument(f"unavailable_value is {setting!r}. Give the connector's unavailable.value.placeholder.")
    text, encoded = raw.decode(errors="replace"), base64.b64encode(raw).decode()
    as_uuid = uuid.UUID(bytes=hashlib.md5(raw, usedforsecurity=False).digest(), version=3)
    scalars = {text, raw, encoded, base64.urlsafe_b64encode(raw).decode(), orjson.dumps({text: text}).decode()}
    nested = [[text], [raw], [encoded], [str(as_uuid)], [as_uuid], memoryview(raw).cast("b").tolist(), {text: text}]

    def is_placeholder(value: Any) -> bool:
        if isinstance(value, str | bytes):
            return value in scalars
        return isinstance(value, list | dict) and value in nested

    return is_placeholder
