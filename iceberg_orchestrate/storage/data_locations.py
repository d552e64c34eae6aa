"""Where a new data or delete file goes, by the rules of Java's LocationProviders."""

from __future__ import annotations

from collections.abc import Sequence

import mmh3

from ..spec.metadata import TableMetadata
from .locations import parse_location
from .metadata_files import data_folder


def data_location(metadata: TableMetadata, name: str, partition_folders: Sequence[str] = ()) -> str:
    root, path = data_folder(metadata), "/".join([*partition_folders, name])
    if not metadata.flag("write.object-storage.enabled", False):
        return f"{root}/{path}"
    by_partition = metadata.flag("write.object-storage.partitioned-paths", True)
    path, table = path if by_partition else name, metadata.location.rstrip("/")
    bits = f"{mmh3.hash(path.encode(), signed=False):032b}"[-20:]
    spread = f"{root}/{bits[:4]}/{bits[4:8]}/{bits[8:12]}/{bits[12:]}"
    if root.startswith(table):
        return f"{spread}{'/' if by_partition else '-'}{path}"
    # A folder that tables share. The last two parts of the location, mostly namespace and name, tell them apart.
    parent, own = ["", "", *filter(None, parse_location(table).path.split("/"))][-2:]
    return f"{spread}/{parent}/{own}/{path}"
