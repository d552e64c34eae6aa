"""Two names for one table would each take the other's files for garbage, in an expiry or a purge."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from ..errors import AlreadyExists, CatalogError, CorruptFile, NoSuchTable, StorageError, UnsupportedFeature
from ..storage.locations import parse_location
from ..storage.metadata_files import read_metadata
from .base import Backend, Identifier, dotted


def require_unregistered(backend: Backend, metadata_location: str, tables: Iterable[Identifier]) -> None:
    """Raises if one of `tables` is the table of that metadata file, in this or another version."""
    new = None
    with contextlib.suppress(StorageError):  # only the catalog's server may be allowed to read it
        new = read_metadata(backend.storage, metadata_location)

    def is_same(identifier: Identifier) -> bool:
        try:
            state = backend.load_table(identifier)
        except (NoSuchTable, CatalogError, StorageError, CorruptFile, UnsupportedFeature):
            return False  # registering an earlier file is how a damaged table is mended
        known = state.metadata
        if new is not None:  # a copy of a table keeps its uuid, and has a location of its own
            return new.uuid == known.uuid and parse_location(new.location) == parse_location(known.location)
        versions = [state.metadata_location, *(entry["metadata-file"] for entry in known.entries("metadata-log"))]
        return parse_location(metadata_location) in map(parse_location, versions)

    if twin := next(filter(is_same, tables), None):
        raise AlreadyExists(
            f"Catalog {backend.name!r} already has that table, as {dotted(twin)!r}, and maintenance of either would "
            "delete the other's files. Use rename_table(), or drop the other first, without purging."
        )
