"""Queries in .sql files, and a folder of them as tables that are made from each other."""

from __future__ import annotations

import graphlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ..errors import ConfigurationError, InvalidArgument, require_choice
from .lineage import table_names

TextOrPath: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class QueryFile:
    """One file of a folder."""

    table: str
    path: Path
    reads: tuple[str, ...]  # those that the folder makes are spelt as their `table`


def text_of(query: TextOrPath, folders: Sequence[TextOrPath] = (".",)) -> str:
    """The query itself, or what its file holds. A relative path is looked for in `folders`."""
    if not isinstance(query, str | os.PathLike):
        raise InvalidArgument(f"{query!r:.80} is not a query. Give its text, or the path of a .sql file.")
    is_text = isinstance(query, str) and ("\n" in query or not query.lower().endswith(".sql"))
    text = str(query) if is_text else _read([Path(folder, query) for folder in folders])
    if template := re.search(r"\{\{\s*[A-Za-z_].*?\}\}", text):  # between quotes, it would match no row in silence
        raise InvalidArgument(
            f"The query has the template {template[0]}, and templates in SQL are not filled in. Write a parameter "
            "such as $day, and give its value in parameters=."
        )
    return text


def _read(paths: Sequence[Path]) -> str:
    path = next((path for path in paths if path.is_file()), paths[0])
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(f"{path.absolute()} cannot be read: {error}. Give a .sql file in UTF-8.") from None


def read_folder(folder: TextOrPath, namespace: str | None) -> list[QueryFile]:
    """Each after those that it reads. A table has its file's name, in `namespace` or else that of the file's folder."""
    root, paths = Path(os.path.abspath(folder)), dict[str, tuple[str, Path]]()
    for path in sorted(root.rglob("*.sql")):
        if any(part.startswith(".") for part in path.relative_to(root).parts):  # editors and mounts keep copies there
            continue
        table = f"{namespace or path.parent.name}.{path.stem}"
        if (other := paths.setdefault(table.lower(), (table, path))[1]) != path:
            raise ConfigurationError(f"{other} and {path} are both the table {table}. Rename one of them.")
    if not paths:
        raise ConfigurationError(f"There is no .sql file in {root}. Give the folder that has the queries.")
    files, spelt = {}, {key: table for key, (table, _) in paths.items()}
    for table, path in paths.values():
        try:
            reads = table_names(text_of(path))
        except InvalidArgument as error:
            raise InvalidArgument(f"{path}: {error}") from None
        files[table] = QueryFile(table, path, tuple(spelt.get(name.lower(), name) for name in reads))
    try:
        order = list(graphlib.TopologicalSorter({table: file.reads for table, file in files.items()}).static_order())
    except graphlib.CycleError as error:
        raise ConfigurationError(
            f"The queries in {root} form a cycle: {' reads '.join(reversed(error.args[1]))}. No table can be made "
            "from itself, so change one of them."
        ) from None
    return [files[table] for table in order if table in files]


def with_options(
    files: Sequence[QueryFile], shared: Mapping[str, Any], per_table: Mapping[str, Mapping[str, Any]] | None
) -> list[tuple[QueryFile, dict[str, Any]]]:
    """A table's own options take the place of the shared ones."""
    for table in per_table or ():
        require_choice("table in per_table", table, [file.table for file in files])
    return [(file, {**shared, **(per_table or {}).get(file.table, {})}) for file in files]
