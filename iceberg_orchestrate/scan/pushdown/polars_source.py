"""Rows as a Polars LazyFrame."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from ...errors import import_extra
from ..frames import polars_frame
from .polars_filters import condition_of, without_hints

if TYPE_CHECKING:
    from ..rows import Rows


def lazy_frame(rows: Rows) -> Any:
    """Each query reads the rows anew. Polars applies all of its filter to them, so ours only has to be no stricter."""
    schema = polars_frame(rows.schema.empty_table()).schema
    frame = import_extra("polars.io.plugins", "polars").register_io_source(partial(_frames, rows), schema=schema)
    if tuple(map(int, import_extra("polars", "polars").__version__.split(".")[:2])) >= (1, 26):
        return frame
    # Some older versions lose a filter that they fail to hand to a source, so they are given no chance to try.
    return frame.map_batches(lambda rows: rows, predicate_pushdown=False, streamable=True)


def _frames(rows: Rows, columns: list[str] | None, predicate: Any, limit: int | None, _: int | None) -> Iterator[Any]:
    predicate, names = without_hints(predicate), rows.schema.names
    if columns:
        wanted = {*columns, *(() if predicate is None else predicate.meta.root_names())}
        names = [name for name in names if name in wanted]
    # Polars pushes a limit down only if it comes before the filter, so rows that fail the filter count towards it.
    condition = condition_of(predicate) if predicate is not None and limit is None else None
    is_empty = True
    for table in () if limit == 0 else rows._for_engine(names, condition):
        if limit is not None:
            table, limit = table.slice(0, limit), max(0, limit - table.num_rows)
        frame = polars_frame(table)
        frame, is_empty = frame if predicate is None else frame.filter(predicate), False
        yield frame if columns is None else frame.select(columns)
        if limit == 0:
            return
    if is_empty:  # older versions take the columns from the first frame
        frame = polars_frame(rows.schema.empty_table())
        yield frame if columns is None else frame.select(columns)
