"""Decoding Avro records into Arrow columns with Polars, which the extra `fast` installs.

Polars refuses much that manifests hold: logical types, defaults, a record without fields. So it gets the file's own
bytes under a new header, whose schema is plain and flat. Avro writes a nested record's fields in line, so the bytes
are the same. Whatever Polars does not decode for certain is left to fastavro.
"""

from __future__ import annotations

import importlib.util
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import orjson
import pyarrow as pa

from ..errors import pass_on_if_interrupt
from .avro import Container, encode, one_block_container, plain_schema

_PRIMITIVES = ("boolean", "int", "long", "float", "double", "bytes", "string")
_END_MARK = 0x1CEBE26

_inherited_polars = False
# A fork waits for it. The child would get a module that is half imported, by a thread that it does not have.
_IMPORTING = threading.RLock()


def native_columns(container: Container, wanted: Callable[[str], bool]) -> dict[str, pa.Array] | None:
    """The wanted columns, or None if fastavro has to do the work. Field 100 of the record 2 is named "2.100"."""
    try:
        return _decode(container, wanted) if can_decode_natively() and not container.may_prefix_fixed else None
    except BaseException as error:  # a panic in Rust is no Exception
        if type(error).__name__ != "PanicException" and not isinstance(error, Exception):
            raise
        pass_on_if_interrupt(error)
        return None


def can_decode_natively() -> bool:
    return not _inherited_polars and importlib.util.find_spec("polars") is not None


def _decode(container: Container, wanted: Callable[[str], bool]) -> dict[str, pa.Array] | None:
    fields = _flat_fields(container.header["avro.schema"])
    if fields is None:
        return None
    with _IMPORTING:
        import polars as pl

    # Polars does not notice bytes that are left over. So one more record follows, which must come out as it went in:
    # its first field is a mark, and zeros are a value of any type.
    padding = sum(8 + _fixed_size(kind) for _, kind in fields)
    bodies = [*(body for _, body in container.blocks), encode("int", _END_MARK), bytes(padding)]
    members = [{"name": f"f{index}", "type": kind} for index, (_, kind) in enumerate(fields)]
    data = one_block_container({"type": "record", "name": "flat", "fields": members}, container.count + 1, bodies)
    names = {f"f{index}": name for index, (name, _) in enumerate(fields) if index == 0 or wanted(name)}
    frame = pl.read_avro(io.BytesIO(data), columns=list(names))
    # One column at a time: DataFrame.to_arrow starts Polars' threads, and Polars hangs in any process forked later.
    arrays = {names[column.name]: column.to_arrow(compat_level=pl.CompatLevel.oldest()) for column in frame}
    if arrays[fields[0][0]][container.count :].to_pylist() != [_END_MARK]:
        return None
    return {name: array[: container.count] for name, array in arrays.items()}


@lru_cache(maxsize=64)
def _flat_fields(schema_text: str) -> list[tuple[str, Any]] | None:
    def flatten(record: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for field in record["fields"]:
            if _is(field["type"], "record"):
                yield from flatten(field["type"], f"{prefix}{field['name']}.")
            else:
                yield prefix + field["name"], field["type"]

    fields = list(flatten(plain_schema(orjson.loads(schema_text)), ""))
    if fields[0][1] != "int" or not all(_is_simple(kind) for _, kind in fields):
        return None
    return [(name, _with_valid_names(kind)) for name, kind in fields]


def _is_simple(kind: Any) -> bool:
    """The shapes that the manifests of known writers have."""
    if isinstance(kind, list):
        return len(kind) == 2 and kind[0] == "null" and _is_simple(kind[1])
    if _is(kind, "array"):
        items = kind["items"]
        members = [field["type"] for field in items["fields"]] if _is(items, "record") else [items]
        return all(member in _PRIMITIVES for member in members)
    return kind in _PRIMITIVES or _is(kind, "fixed")


def _with_valid_names(kind: Any) -> Any:
    """A name may not start with a digit."""
    if isinstance(kind, list):
        return list(map(_with_valid_names, kind))
    if _is(kind, "array") and _is(record := kind["items"], "record"):
        return kind | {"items": record | {"fields": [f | {"name": f"f{f['name']}"} for f in record["fields"]]}}
    return kind


def _fixed_size(kind: Any) -> int:
    return int(kind["size"]) if _is(kind, "fixed") else 0


def _is(kind: Any, name: str) -> bool:
    return isinstance(kind, dict) and kind["type"] == name


def _after_fork() -> None:
    """The threads of a parent's Polars are gone in its child, and any call that needed them would wait for ever."""
    global _inherited_polars, _IMPORTING
    _inherited_polars, _IMPORTING = "polars" in sys.modules, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _IMPORTING.acquire(), after_in_parent=lambda: _IMPORTING.release(), after_in_child=_after_fork
    )
