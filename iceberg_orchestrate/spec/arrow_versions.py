"""What depends on the version of Arrow. Managed Airflow pins versions as old as 16.1."""

from __future__ import annotations

import contextlib
import uuid
from typing import Any

import pyarrow as pa

from ..errors import UnsupportedFeature

ARROW = int(pa.__version__.partition(".")[0])
PAGE_ROW_LIMIT_FROM, BLOOM_FILTERS_FROM = 23, 24


def newer_arrow_needed(cause: str, version: int) -> UnsupportedFeature:
    return UnsupportedFeature(
        f"{cause}, which needs pyarrow {version} or later, and this is {pa.__version__}. Upgrade pyarrow, or use Spark."
    )


class _UuidScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **_: Any) -> uuid.UUID | None:
        return None if self.value is None else uuid.UUID(bytes=self.value.as_py())


class _Uuid(pa.ExtensionType):  # type: ignore[misc]
    """Arrow's canonical type, which it ships from version 18."""

    def __init__(self) -> None:
        super().__init__(pa.binary(16), "arrow.uuid")

    def __hash__(self) -> int:
        return hash(self.extension_name)

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_: Any) -> _Uuid:
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _UuidScalar


def _uuid_type() -> pa.DataType:
    if hasattr(pa, "uuid"):
        return pa.uuid()
    with contextlib.suppress(pa.ArrowKeyError):  # another library has done the same
        pa.register_extension_type(_Uuid())  # or rows that are spilled to disk come back as bytes
    return _Uuid()


UUID = _uuid_type()


def is_uuid(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.uuid"


def is_bool8(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.bool8"
