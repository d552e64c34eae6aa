"""Table metadata files."""

from __future__ import annotations

import gzip
import zlib

import orjson

from ..errors import CorruptFile, pass_on_if_interrupt
from ..spec.metadata import TableMetadata
from .cache import Cache
from .files import Storage
from .locations import is_written_once

_CACHE: Cache[TableMetadata] = Cache(64 << 20)
_PARSED_BYTES_PER_BYTE, _PARSED_BYTES_AT_LEAST = 4, 32 << 10


def read_metadata(storage: Storage, location: str) -> TableMetadata:
    if cached := _CACHE.get(location):
        return cached
    data = storage.read(location)
    try:
        text = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
        metadata = TableMetadata.from_json(orjson.loads(text))
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, OSError, zlib.error) as error:
        pass_on_if_interrupt(error)
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CorruptFile(
            f"{location} is not valid table metadata: {problem}. "
            "Restore the file, or register the table again from an earlier metadata file."
        ) from None
    remember_metadata(location, metadata, len(text))
    return metadata


def remember_metadata(location: str, metadata: TableMetadata, size_bytes: int) -> None:
    if is_written_once(location):
        _CACHE.put(location, metadata, parsed_size(metadata, size_bytes))


def parsed_size(metadata: TableMetadata, json_bytes: int | None = None) -> int:
    """About what the metadata takes in memory."""
    return _PARSED_BYTES_AT_LEAST + _PARSED_BYTES_PER_BYTE * (json_bytes or len(orjson.dumps(metadata.document)))


def encode_metadata(metadata: TableMetadata) -> tuple[bytes, str]:
    """The file's content, and the ending of its name."""
    data = orjson.dumps(metadata.document)
    if metadata.properties.get("write.metadata.compression-codec", "none").lower() == "gzip":
        return gzip.compress(data, 1), ".gz.metadata.json"
    return data, ".metadata.json"


def metadata_folder(metadata: TableMetadata) -> str:
    return metadata.properties.get("write.metadata.path", f"{metadata.location}/metadata").rstrip("/")


def data_folder(metadata: TableMetadata) -> str:
    return metadata.properties.get("write.data.path", f"{metadata.location}/data").rstrip("/")
