"""Reading Avro data files. Arrow has no Avro reader, so rows pass through Python, a batch at a time."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any, NamedTuple, cast

import fastavro
import orjson
import pyarrow as pa

from ..errors import UnsupportedFeature, pass_on_if_interrupt
from ..kernels.arrays import table_of
from ..spec.arrow_types import FIELD_ID
from .batches import BATCH_BYTES

_BATCH_ROWS = 16_384
_GROWTH = 8  # a small number takes one byte in Avro, and eight in Arrow or in a Python list
_SYNC_BYTES = 16
_PLAIN = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "bytes": pa.binary(),
}
_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}


class _Shape(NamedTuple):
    """A part of a file's schema, twice."""

    avro: Any  # to decode with: without logical types for times, which Python's own types could not all hold
    arrow: pa.DataType


class AvroRows:
    def __init__(self, source: Any, location: str) -> None:
        self._source, self._location = source, location
        with self._decoding():
            header = fastavro.block_reader(source)
            shape = _Translator(location).shape(orjson.loads(header.metadata["avro.schema"]))
            self._avro, self.schema = fastavro.parse_schema(shape.avro), pa.schema(shape.arrow)
            self.row_count = sum(_block_lengths(source))

    def read(self, names: Sequence[str], wanted: object, batch_bytes: int | None) -> Iterator[tuple[int, pa.Table]]:
        kind, start = pa.struct([self.schema.field(name) for name in names]), 0

        def decode(body: io.BytesIO, block: Any) -> Iterator[Any]:
            return (fastavro.schemaless_reader(body, self._avro, None) for _ in range(block.num_records))

        with self._decoding():
            self._source.seek(0)
            for records in record_batches(fastavro.block_reader(self._source), batch_bytes or BATCH_BYTES, decode):
                yield start, table_of(pa.array(records, kind).flatten(), pa.schema(kind), len(records))
                start += len(records)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """fastavro meets damage with whatever error it happens to cause."""
        try:
            yield
        except (UnsupportedFeature, OSError, MemoryError):
            raise
        except Exception as error:
            pass_on_if_interrupt(error)
            if "you need to install" in str(error) or "Unrecognized codec" in str(error):
                raise UnsupportedFeature(f"{self._location} cannot be decompressed: {error}.") from None
            raise pa.ArrowInvalid(str(error) or type(error).__name__) from None


def avro_blocks(stream: IO[bytes]) -> Any:
    """fastavro's reader of blocks. It asks for the stream's position, which not every decompressor can tell."""
    return fastavro.block_reader(cast("IO[bytes]", SimpleNamespace(read=stream.read, tell=lambda: 0)))


def record_batches(
    blocks: Iterable[Any],
    batch_bytes: int = BATCH_BYTES,
    decode: Callable[[io.BytesIO, Any], Iterable[Any]] = lambda _, block: block,
) -> Iterator[list[Any]]:
    """The records of fastavro's blocks. Avro stores each value in full, so the bytes read so far tell their size."""
    records: list[Any] = []
    room = limit = batch_bytes // _GROWTH
    for block in blocks:
        body = vars(block)["bytes_"]  # decompressed, and what iterating over the block reads from
        for record in decode(body, block):
            records.append(record)
            if body.tell() >= room or len(records) >= _BATCH_ROWS:
                yield records
                records, room = [], body.tell() + limit
        room -= body.tell()
    if records:
        yield records


def _block_lengths(source: Any) -> Iterator[int]:
    """The number of rows in each block after the header. No block is decompressed."""
    position, end = source.tell(), source.seek(0, io.SEEK_END)
    while position < end:
        source.seek(position)
        stream = io.BytesIO(source.read(20))  # two numbers, of at most ten bytes each
        numbers: list[Any] = [fastavro.schemaless_reader(stream, "long", None) for _ in range(2)]
        position += stream.tell() + numbers[1] + _SYNC_BYTES
        if min(numbers) < 0 or position > end:
            raise ValueError("a block is cut short or damaged")
        yield numbers[0]


class _Translator:
    def __init__(self, location: str) -> None:
        self._location = location
        self._named: dict[str, _Shape] = {}  # Avro defines a named type once, and then refers to it

    def shape(self, node: Any) -> _Shape:
        if isinstance(node, str):
            return _Shape(node, _PLAIN[node]) if node in _PLAIN else self._named[node.rpartition(".")[2]]
        if isinstance(node, list):
            return self._optional([self.shape(branch) for branch in node])
        if node["type"] in ("record", "fixed", "enum"):
            name = node["name"].rpartition(".")[2]
            shape = self._record(node) if node["type"] == "record" else _scalar(node)
            alias = f"t{len(self._named)}_{name}"
            self._named[name] = self._named[alias] = _Shape(alias, shape.arrow)
            return _Shape(shape.avro | {"name": alias}, shape.arrow)
        if node["type"] == "array":
            items = self.shape(node["items"])
            avro = {"type": "array", "items": items.avro}
            if node.get("logicalType") == "map":
                return _Shape(avro, pa.map_(items.arrow[0].with_nullable(False), items.arrow[1]))
            return _Shape(avro, pa.list_(_field("element", items.arrow, node.get("element-id"))))
        if node["type"] == "map":
            values = self.shape(node["values"])
            key = _field("key", pa.string(), node.get("key-id")).with_nullable(False)
            kind = pa.map_(key, _field("value", values.arrow, node.get("value-id")))
            return _Shape({"type": "map", "values": values.avro}, kind)
        return _scalar(node) if "logicalType" in node else self.shape(node["type"])

    def _record(self, node: Any) -> _Shape:
        members = [(f.get("iceberg-field-name", f["name"]), self.shape(f["type"]), f) for f in node["fields"]]
        return _Shape(
            {"type": "record", "fields": [{"name": name, "type": shape.avro} for name, shape, _ in members]},
            pa.struct([_field(name, shape.arrow, f.get("field-id")) for name, shape, f in members]),
        )

    def _optional(self, branches: list[_Shape]) -> _Shape:
        kinds = [branch.arrow for branch in branches if branch.arrow != pa.null()] or [pa.null()]
        if len(kinds) > 1:
            raise UnsupportedFeature(
                f"{self._location} has an Avro union of several types, which Iceberg has no type for. "
                "Rewrite the file with one type in each column."
            )
        return _Shape([branch.avro for branch in branches], kinds[0])


def _scalar(node: Any) -> _Shape:
    physical, logical = node["type"], node.get("logicalType", "")
    avro = {key: node[key] for key in ("type", "size", "symbols") if key in node}
    family, _, unit = logical.removeprefix("local-").partition("-")
    if logical == "decimal":
        digits = {"precision": node["precision"], "scale": node.get("scale", 0)}
        return _Shape(avro | digits | {"logicalType": logical}, pa.decimal128(**digits))
    if family == "timestamp":
        return _Shape(avro, pa.timestamp(_UNITS[unit], "UTC" if node.get("adjust-to-utc") else None))
    if family == "time":
        return _Shape(avro, (pa.time32 if physical == "int" else pa.time64)(_UNITS[unit]))
    if physical == "fixed":
        return _Shape(avro, pa.binary(node["size"]))
    return _Shape(avro, pa.date32() if logical == "date" else pa.string() if physical == "enum" else _PLAIN[physical])


def _field(name: str, kind: pa.DataType, number: int | None) -> pa.Field:
    return pa.field(name, kind, metadata=None if number is None else {FIELD_ID: str(number)})
