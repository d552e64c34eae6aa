"""The Parquet annotations that Arrow leaves out: VARIANT, and before version 21 UUID.

Arrow writes such a column as the plain group or bytes that it is, and the annotation is then put into
the footer. Nothing in a Parquet file points into its footer, so the footer may grow.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..errors import UnsupportedFeature
from ..spec.arrow_versions import ARROW
from ..spec.types import Field
from .parquet_footer import varint

# In Thrift's compact encoding, each field of a struct starts with a byte for its type and its distance from the last.
_NAME, _STOP = b"\x18", b"\x00"
# What lies between SchemaElement.name (4) and the value of field_id (9). A variant has num_children (5) = 2.
_BEFORE_ID = {"variant": b"\x15\x04\x45", "uuid": b"\x55"}
# SchemaElement.logicalType (10) = LogicalType.VARIANT (16) = VariantType.specification_version (1) = 1
_VARIANT = b"\x1c" + b"\x0c\x20" + b"\x13\x01" + _STOP + _STOP
# SchemaElement.logicalType (10) = LogicalType.UUID (14)
_UUID = b"\x1c" + b"\xec" + _STOP + _STOP
_ANNOTATIONS = {"variant": _VARIANT} | ({"uuid": _UUID} if ARROW < 21 else {})


def lacks_annotation(field: Field) -> bool:
    return str(field.type) in _ANNOTATIONS


class AnnotatingSink(io.RawIOBase):
    """Passes a Parquet file on to `sink`."""

    def __init__(self, sink: Any, fields: Sequence[Field]) -> None:
        self._sink, self._fields = sink, fields
        self._held: bytearray | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self._held is None:
            self._sink.write(data)
        else:
            self._held += data
        return len(data)

    @contextmanager
    def annotating(self) -> Iterator[None]:
        """Close the writer inside this: what it writes then is kept back, and passed on with its footer annotated."""
        self._held = bytearray()
        yield
        # A file ends with its footer, the footer's length and four magic bytes.
        tail = bytes(self._held)
        start = len(tail) - 8 - int.from_bytes(tail[-8:-4], "little")
        footer = tail[start:-8]
        for field in self._fields:
            footer = _annotate(footer, field)
        self._sink.write(tail[:start] + footer + len(footer).to_bytes(4, "little") + tail[-4:])


def _annotate(footer: bytes, field: Field) -> bytes:
    """The schema comes first in a footer and ids are unique in it, so the first match is the field's own element."""
    name, kind = field.name.encode(), str(field.type)
    element = _NAME + varint(len(name)) + name + _BEFORE_ID[kind] + varint(field.id * 2)
    if element + _STOP not in footer:
        raise UnsupportedFeature(
            f"Column {field.name!r} is a {kind}, which cannot be written with this version of pyarrow. "
            "Nothing was committed. Write and compact this table with Spark."
        )
    return footer.replace(element + _STOP, element + _ANNOTATIONS[kind] + _STOP, 1)
