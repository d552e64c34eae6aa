"""Avro container files, on top of fastavro's codec.

Records are decoded a block at a time under a plain copy of the file's schema: no logical types, so that values arrive
in stored form, and fields named by their ids, so that a writer's choice of names does not matter.
"""

from __future__ import annotations

import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import fastavro
import orjson

from ..errors import CorruptFile, pass_on_if_interrupt
from ..spec.types import Schema

_BYTES = fastavro.parse_schema("bytes")
_LONG = fastavro.parse_schema("long")
_HEADER = fastavro.parse_schema({"type": "map", "values": "bytes"})
_MAGIC = b"Obj\x01"
_MISCOUNTED = "a block does not hold the records that it announces"
_FIXED = re.compile(r'\{"type":"fixed","name":"fixed_\d+","size":\d+\}|"fixed_\d+"(?=\])')  # defined, or used again


@dataclass(frozen=True)
class Container:
    """An Avro file, inflated and not yet decoded."""

    location: str
    header: Mapping[str, str]
    blocks: list[tuple[Any, bytes]]  # how many records each holds, and their bytes

    @property
    def count(self) -> int:
        return sum(count for count, _ in self.blocks)

    @property
    def may_prefix_fixed(self) -> bool:
        """Recent versions of Java put a length before a partition value of type fixed, which Avro does not."""
        return "iceberg.schema" in self.header and '"fixed_' in self.header["avro.schema"]  # only Java writes that key

    def records(self, without: frozenset[str] = frozenset()) -> list[Any]:
        """As dicts keyed by the text of each field id. The fields in `without` need not be there."""
        with _failures(self.location):
            if self.may_prefix_fixed and (prefixed := _with_prefixed_fixed(self.header, self.blocks)):
                return prefixed
            text = self.header["avro.schema"]
            return _decode(
                self.blocks, _plain_array_schema(text), _plain_array_schema(text, without) if without else None
            )

    def records_with_bytes(self) -> list[tuple[Any, bytes]]:
        """Each record, and how the file spells it."""
        found = []
        with _failures(self.location):
            schema = _plain_record_schema(self.header["avro.schema"])
            for count, body in self.blocks:
                stream, start = io.BytesIO(body), 0
                for _ in range(count):
                    found.append(
                        (fastavro.schemaless_reader(stream, schema, None), body[start : (start := stream.tell())])
                    )
                if start != len(body):
                    raise ValueError(_MISCOUNTED)
        return found


def open_container(data: bytes, location: str) -> Container:
    with _failures(location):
        stream = io.BytesIO(data)
        if stream.read(4) != _MAGIC:
            raise ValueError("it is not an Avro file")
        raw: Any = fastavro.schemaless_reader(stream, _HEADER, None)
        header = {key: value.decode() for key, value in raw.items()}
        return Container(location, header, list(_blocks(data, stream, header.get("avro.codec", "null"))))


@contextmanager
def _failures(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        pass_on_if_interrupt(error)
        raise CorruptFile(
            f"{location} cannot be decoded: {str(error) or 'it is cut short or damaged'}. "
            "Restore the file, or roll the table back to a snapshot that does not use it."
        ) from None


def _decode(blocks: Iterable[tuple[Any, bytes]], schema: Any, wanted: Any = None) -> list[Any]:
    records: list[Any] = []
    for count, body in blocks:
        # A count, that many items and a zero is how Avro spells an array.
        stream = io.BytesIO(encode(_LONG, count) + body + b"\0")
        block: Any = fastavro.schemaless_reader(stream, schema, wanted)
        if len(block) != count or stream.read(1):
            raise ValueError(_MISCOUNTED)
        records += block
    return records


def _with_prefixed_fixed(header: Mapping[str, str], blocks: list[tuple[Any, bytes]]) -> list[Any] | None:
    """Such a manifest can decode by its schema without an error, to wrong values, so this reading is tried first."""
    try:
        members = orjson.loads(header["partition-spec"])
        columns = Schema.from_json(orjson.loads(header["schema"])).by_id
        sizes = {str(f["field-id"]): columns[f["source-id"]].primitive.length for f in members}
        records = _decode(blocks, _plain_array_schema(_FIXED.sub('"bytes"', header["avro.schema"])))
        values = [(sizes[number], value) for record in records for number, value in record["2"]["102"].items()]
    except (ValueError, LookupError, EOFError, OverflowError, MemoryError):
        return None
    return records if all(len(value) == size for size, value in values if size and isinstance(value, bytes)) else None


def _blocks(data: bytes, stream: io.BytesIO, codec: str) -> Iterable[tuple[Any, bytes]]:
    if codec not in ("null", "deflate"):
        for block in fastavro.block_reader(io.BytesIO(data)):
            yield block.num_records, vars(block)["bytes_"].getvalue()
        return
    marker = stream.read(16)
    if len(marker) < 16:
        raise ValueError("it ends inside its header")
    while stream.tell() < len(data):
        count = fastavro.schemaless_reader(stream, _LONG, None)
        body: Any = fastavro.schemaless_reader(stream, _BYTES, None)
        if stream.read(16) != marker:
            raise ValueError("a block is cut short or damaged")
        yield count, zlib.decompress(body, -15) if codec == "deflate" else body


def plain_schema(node: Any, without: frozenset[str] = frozenset()) -> Any:
    if isinstance(node, list):
        return [plain_schema(branch, without) for branch in node]
    if not isinstance(node, dict):
        return node
    if node["type"] == "record":
        named = ((str(f.get("field-id", f["name"])), f["type"]) for f in node["fields"])
        fields = [{"name": name, "type": plain_schema(kind, without)} for name, kind in named if name not in without]
        return {"type": "record", "name": node["name"], "fields": fields}
    if node["type"] == "array":
        return {"type": "array", "items": plain_schema(node["items"], without)}
    if node["type"] == "fixed":
        return {"type": "fixed", "name": node["name"], "size": node["size"]}
    return node if node["type"] in ("map", "enum") else plain_schema(node["type"], without)


@lru_cache(maxsize=64)
def _plain_array_schema(text: str, without: frozenset[str] = frozenset()) -> Any:
    return fastavro.parse_schema({"type": "array", "items": plain_schema(orjson.loads(text), without)})


@lru_cache(maxsize=16)
def _plain_record_schema(text: str) -> Any:
    return fastavro.parse_schema(plain_schema(orjson.loads(text)))


def encode(schema: Any, value: Any) -> bytes:
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, schema, value)
    return buffer.getvalue()


def encode_container(schema_text: bytes, header: Mapping[str, str], records: list[bytes]) -> bytes:
    """A deflated container of records that are already encoded."""
    marker = os.urandom(16)
    entries = {"avro.schema": schema_text, "avro.codec": b"deflate"} | {k: v.encode() for k, v in header.items()}
    parts = [_MAGIC, encode(_HEADER, entries), marker]
    for start in range(0, len(records), 500):
        block = records[start : start + 500]
        parts += [encode(_LONG, len(block)), encode(_BYTES, zlib.compress(b"".join(block), wbits=-15)), marker]
    return b"".join(parts)


def one_block_container(schema: Any, count: int, bodies: list[bytes]) -> bytes:
    """Records that are already encoded, uncompressed and under another schema, for another decoder."""
    marker, header = bytes(16), encode(_HEADER, {"avro.schema": orjson.dumps(schema), "avro.codec": b"null"})
    return b"".join(
        [_MAGIC, header, marker, encode(_LONG, count), encode(_LONG, sum(map(len, bodies))), *bodies, marker]
    )
