"""From the names in a query to one snapshot of each table."""

from __future__ import annotations

from collections.abc import Iterable

from ..catalog.base import Backend, Identifier, dotted, parse_identifier
from ..errors import InvalidArgument, NoSuchNamespace, NoSuchTable
from ..scan.table_scan import Scan, new_scan
from ..storage.state import TableState
from .statement import TableName


def pin_tables(backend: Backend, names: Iterable[TableName]) -> dict[TableName, Scan]:
    """The main branch of each, as it is now. All spellings of one table get the same Scan."""
    scans: dict[tuple[str, str | None], Scan] = {}
    pinned = {}
    for name in names:
        state = _load(backend, identifier_of(name))
        # Some catalogs ignore case. The uuid alone would not do, since a copy of a table keeps it.
        pinned[name] = scans.setdefault((state.name.lower(), state.metadata.uuid), new_scan(state))
    return pinned


def identifier_of(name: TableName) -> Identifier:
    """DuckDB takes at most three parts, so a deeper namespace is quoted as one: "a.b.c".orders."""
    return parse_identifier((*".".join(name[:-1]).split("."), name[-1]))


def _load(backend: Backend, identifier: Identifier) -> TableState:
    """The table of just that name, or else the only one whose name differs by case alone."""
    try:
        return backend.load_table(identifier)
    except NoSuchTable:
        alike = _alike(backend, identifier)
        if not alike:
            raise
    if len(alike) > 1:
        choices = " or ".join(sorted(map(dotted, alike)))
        raise InvalidArgument(f"{dotted(identifier)} could be {choices}. Spell it just as one of them is spelt.")
    return backend.load_table(alike[0])


def _alike(backend: Backend, identifier: Identifier) -> list[Identifier]:
    found: list[Identifier] = [()]
    try:
        for depth, part in enumerate(identifier, 1):
            inside = backend.list_tables if depth == len(identifier) else backend.list_namespaces
            found = [child for parent in found for child in inside(parent) if child[-1].lower() == part.lower()]
    except NoSuchNamespace:
        return []
    return found
