"""Deletion vectors, and the Puffin files that hold them."""

from __future__ import annotations

import array
import struct
import zlib
from collections.abc import Sequence

import numpy as np
import orjson
from pyroaring import BitMap64

from ..errors import CorruptFile
from ..kernels.arrays import Indices
from ..spec.manifests import POSITION_DELETES, DataFile
from ..spec.types import ROW_POSITION
from ..version import __version__
from .files import Storage

_FILE_MAGIC = b"PFA1"
_VECTOR_MAGIC = b"\xd1\xd3\x39\x64"


def read_deletion_vector(storage: Storage, file: DataFile) -> Indices:
    blob = storage.read(file.path, file.content_offset or 0, file.content_size)
    body = blob[4:-4]
    if not body.startswith(_VECTOR_MAGIC) or blob != _framed(body):
        raise CorruptFile(
            f"The deletion vector at byte {file.content_offset} of {file.path} fails its checksum. Restore the file."
        )
    return np.frombuffer(BitMap64.deserialize(body[4:]).to_array(), np.int64)


def write_deletion_vectors(
    storage: Storage, location: str, deletes: Sequence[tuple[DataFile, Indices]]
) -> list[DataFile]:
    """One Puffin file, with a vector of all deleted positions for each data file."""
    content = bytearray(_FILE_MAGIC)
    blobs, vectors = [], []
    for target, positions in deletes:
        bitmap = BitMap64(array.array("Q", positions.astype(np.uint64).tobytes()))
        bitmap.run_optimize()
        blob = _framed(_VECTOR_MAGIC + bitmap.serialize())
        blobs.append(
            {
                "type": "deletion-vector-v1",
                "fields": [ROW_POSITION.id],
                "snapshot-id": -1,
                "sequence-number": -1,
                "offset": len(content),
                "length": len(blob),
                "properties": {"referenced-data-file": target.path, "cardinality": str(len(bitmap))},
            }
        )
        vector = DataFile(location, "PUFFIN", target.spec_id, target.partition, len(bitmap), 0, POSITION_DELETES)
        vectors.append(
            vector._replace(referenced_data_file=target.path, content_offset=len(content), content_size=len(blob))
        )
        content += blob
    footer = orjson.dumps({"blobs": blobs, "properties": {"created-by": f"iceberg-orchestrate {__version__}"}})
    content += _FILE_MAGIC + footer + struct.pack("<ii", len(footer), 0) + _FILE_MAGIC
    storage.write(location, bytes(content))
    return [vector._replace(size_bytes=len(content)) for vector in vectors]


def _framed(body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + body + struct.pack(">I", zlib.crc32(body))
