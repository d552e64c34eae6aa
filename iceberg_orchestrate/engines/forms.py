"""Rows in the form that an input's type annotation asks for."""

from __future__ import annotations

import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from ..errors import InvalidArgument, import_extra
from ..scan.rows import Rows, polars_frame
from ..scan.table_scan import Scan


def wanted_type(annotation: Any) -> Any:
    """Without `| None`, and without the list of a fan-in, whose items are loaded one by one."""
    inner = [argument for argument in typing.get_args(annotation) if argument is not type(None)]
    if typing.get_origin(annotation) in (list, typing.Union, types.UnionType) and len(inner) == 1:
        return wanted_type(inner[0])
    return pa.Table if annotation is Any else annotation


def converter(wanted: Any) -> Callable[[Rows], Any]:
    for module, name, convert in _FORMS:
        if wanted is getattr(sys.modules.get(module), name, None):  # an annotation has imported its module
            return convert
    raise InvalidArgument(
        f"A table cannot be loaded as {wanted!r}. Annotate the input as pyarrow.Table, pyarrow.RecordBatchReader, "
        "pandas.DataFrame, polars.DataFrame, polars.LazyFrame, duckdb.DuckDBPyRelation, ray.data.Dataset or "
        "iceberg_orchestrate.Scan."
    )


def _lazy_frame(rows: Rows) -> Any:
    def source(columns: list[str] | None, predicate: Any, limit: int | None, _: int | None) -> Iterator[Any]:
        for batch in rows.to_batches():
            if limit is not None:  # Polars pushes a limit down only if it comes before the filter
                batch, limit = batch.slice(0, limit), max(0, limit - batch.num_rows)
            frame = polars_frame(pa.Table.from_batches([batch]))
            frame = frame if predicate is None else frame.filter(predicate)
            yield frame if columns is None else frame.select(columns)
            if limit == 0:
                return

    schema = polars_frame(rows.schema.empty_table()).schema
    return import_extra("polars.io.plugins", "polars").register_io_source(source, schema=schema)


def _ray_dataset(rows: Rows) -> Any:
    from .ray_datasets import read_dataset  # only here, since it imports Ray

    return read_dataset(rows) if isinstance(rows, Scan) else sys.modules["ray.data"].from_arrow(rows.to_arrow())


_FORMS: tuple[tuple[str, str, Callable[[Rows], Any]], ...] = (
    ("pyarrow", "Table", lambda rows: rows.to_arrow()),
    ("pyarrow", "RecordBatchReader", lambda rows: rows.to_batches()),
    ("pandas", "DataFrame", lambda rows: rows.to_pandas()),
    ("polars", "DataFrame", lambda rows: rows.to_polars()),
    ("polars", "LazyFrame", _lazy_frame),
    # On the default connection, so that two inputs can be joined and `duckdb.sql` can name them.
    ("duckdb", "DuckDBPyRelation", lambda rows: sys.modules["duckdb"].from_arrow(rows)),
    ("ray.data", "Dataset", _ray_dataset),
)
