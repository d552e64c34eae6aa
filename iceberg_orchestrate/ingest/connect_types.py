"""Values in Kafka Connect's JSON, decoded by the schema that comes with them."""

from __future__ import annotations

import base64
import re
import uuid
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

Decoder = Callable[[Any], Any]  # of a value that is not null

_EPOCH = datetime(1970, 1, 1)
_MILLI, _MICRO, _NANO = 1_000_000, 1000, 1  # in nanoseconds
_NANOS_PER_DAY = 86_400 * 10**9
_BELOW_MICROS = re.compile(r"\.\d{6}(\d{1,3})")


def column_decoders(envelope: Mapping[str, Any]) -> dict[str, Decoder]:
    """For the columns whose JSON is not yet their value."""
    return _field_decoders({f["field"]: f for f in envelope["fields"]}["after"])


def _field_decoders(struct: Mapping[str, Any]) -> dict[str, Decoder]:
    return {f["field"]: decode for f in struct["fields"] if (decode := _decoder(f))}


def _decoder(schema: Mapping[str, Any]) -> Decoder | None:
    name, kind = schema.get("name", ""), schema["type"]
    if name == "org.apache.kafka.connect.data.Decimal":
        return partial(_decimal, int(schema["parameters"]["scale"]))
    if name in _BY_NAME:
        return _BY_NAME[name]
    if kind == "array":
        item = _decoder(schema["items"])
        return (lambda values: [_decoded(item, value) for value in values]) if item else None
    if kind == "map":
        return partial(_map, _decoder(schema["keys"]), _decoder(schema["values"]))
    if kind == "struct":
        fields = _field_decoders(schema)
        return lambda values: {key: _decoded(fields.get(key), value) for key, value in values.items()}
    return _BY_TYPE.get(kind)


def _decoded(decode: Decoder | None, value: Any) -> Any:
    return value if decode is None or value is None else decode(value)


def _map(key: Decoder | None, item: Decoder | None, entries: Any) -> dict[Any, Any]:
    pairs = entries.items() if isinstance(entries, Mapping) else entries  # a list, unless the keys are text
    return {_decoded(key, k): _decoded(item, v) for k, v in pairs}


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _decimal(scale: int, value: str | int | float | Decimal) -> Decimal:
    if isinstance(value, float):
        raise ValueError("a decimal came as a JSON number, which loses digits: leave decimal.format at BASE64")
    if isinstance(value, str):
        return Decimal(f"{int.from_bytes(_bytes(value), 'big', signed=True)}E{-scale}")  # arithmetic would round
    return Decimal(value)


def _date(days: int) -> date:
    return _EPOCH.date() + timedelta(days)


def _time(unit: int, count: int) -> time:
    micros, nanos = divmod(count * unit, 1000)
    if nanos or not 0 <= count * unit < _NANOS_PER_DAY:
        raise ValueError("Iceberg's time is a whole number of microseconds within one day")
    return (_EPOCH + timedelta(microseconds=micros)).time()


def _timestamp(unit: int, count: int) -> Any:
    micros, nanos = divmod(count * unit, 1000)
    if nanos and abs(count) >= 2**63 - 1:
        raise ValueError("it is infinite")
    return _with_nanos(_EPOCH + timedelta(microseconds=micros), nanos)


def _iso_timestamp(text: str) -> Any:
    return _with_nanos(datetime.fromisoformat(text), _nanos_in(text))


def _iso_time(text: str) -> time:
    if _nanos_in(text):
        raise ValueError("Iceberg's time is a whole number of microseconds")
    return time.fromisoformat(text.removesuffix("Z"))


def _nanos_in(text: str) -> int:
    """What `fromisoformat` drops."""
    found = _BELOW_MICROS.search(text)
    return int(found[1].ljust(3, "0")) if found else 0


def _with_nanos(moment: datetime, nanos: int) -> Any:
    """An Arrow scalar where a datetime would lose digits."""
    if not nanos:
        return moment
    zone = UTC if moment.tzinfo else None
    micros = (moment - _EPOCH.replace(tzinfo=zone)) // timedelta(microseconds=1)
    return pa.scalar(micros * 1000 + nanos, pa.timestamp("ns", "UTC" if zone else None))


# NaN and the infinities come as text.
_BY_TYPE: dict[str, Decoder] = {"bytes": _bytes, "double": float, "float": np.float32}
_BY_NAME: dict[str, Decoder] = {
    "org.apache.kafka.connect.data.Date": _date,
    "org.apache.kafka.connect.data.Time": partial(_time, _MILLI),
    "org.apache.kafka.connect.data.Timestamp": partial(_timestamp, _MILLI),
    "io.debezium.time.Date": _date,
    "io.debezium.time.Time": partial(_time, _MILLI),
    "io.debezium.time.MicroTime": partial(_time, _MICRO),
    "io.debezium.time.NanoTime": partial(_time, _NANO),
    "io.debezium.time.Timestamp": partial(_timestamp, _MILLI),
    "io.debezium.time.MicroTimestamp": partial(_timestamp, _MICRO),
    "io.debezium.time.NanoTimestamp": partial(_timestamp, _NANO),
    "io.debezium.time.ZonedTimestamp": _iso_timestamp,
    "io.debezium.time.IsoDate": lambda text: date.fromisoformat(text.removesuffix("Z")),
    "io.debezium.time.IsoTime": _iso_time,
    "io.debezium.time.IsoTimestamp": lambda text: _iso_timestamp(text.removesuffix("Z")),
    "io.debezium.data.Uuid": uuid.UUID,
    "io.debezium.data.VariableScaleDecimal": lambda number: _decimal(number["scale"], number["value"]),
}
