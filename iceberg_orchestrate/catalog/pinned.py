"""A table without a catalog: one metadata file, read-only."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from ..errors import MissingFile, NoSuchTable, UnsupportedFeature
from ..storage.files import Storage
from ..storage.metadata_files import read_metadata
from ..storage.redaction import redact
from ..storage.state import TableState
from .base import Backend, Identifier
from .succession import VERSION_HINT, version_of


class PinnedBackend(Backend):
    """Its name is the location of the metadata file."""

    def load_table(self, identifier: Identifier) -> TableState:
        return TableState(identifier, read_metadata(self.storage, self.name), self.name, self.storage)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedFeature(
            "A table from open_table() is read-only. To write to it, load it through its catalog, "
            "or add it to one with catalog.register_table()."
        )

    require_writable = commit = create_table = register_table = rename_table = drop_table = _refuse
    list_tables = list_namespaces = ensure_namespace = drop_namespace = _refuse


def require_writable(backend: Backend) -> None:
    """Refuse before any file is written or deleted, not only at the commit."""
    backend.require_writable()


def pin(location: str, properties: Mapping[str, str]) -> PinnedBackend:
    """`location` is a metadata file, or a table's folder."""
    storage = Storage(properties)
    is_file = location.endswith((".json", ".json.gz"))
    found = location if is_file else _current_file(storage, f"{location}/metadata")
    if found is None or not storage.exists(found):
        raise NoSuchTable(
            f"There is no table at {redact(location, properties)}. Give the path of a metadata.json file, or a folder "
            "that holds metadata/version-hint.text. A table that a catalog keeps is opened by its name."
        )
    return PinnedBackend(found, properties)


def _current_file(storage: Storage, folder: str) -> str | None:
    names = storage.list_names(folder)
    # The hint is written after the commit, so it may lag; the highest version is the truth.
    if versions := {version: name for name in names if (version := version_of(name)) is not None}:
        return f"{folder}/{versions[max(versions)]}"
    try:
        hint = storage.read(f"{folder}/{VERSION_HINT}").decode(errors="replace").strip()
    except MissingFile:
        return None
    return next(
        (f"{folder}/{n}" for n in names if n in (hint, f"{hint}.metadata.json", f"{hint}.gz.metadata.json")), None
    )
