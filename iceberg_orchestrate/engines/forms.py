"""Rows in the form that an input's type annotation asks for."""

from __future__ import annotations

import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from ..errors import InvalidArgument
from ..scan.rows import Rows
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


def _ray_dataset(rows: Rows) -> Any:
    from .ray_datasets import read_dataset  # only here, since it imports Ray

    return read_dataset(rows) if isinstance(rows, Scan) else sys.modules["ray.data"].from_arrow(rows.to_arrow())


_FORMS: tuple[tuple[str, str, Callable[[Rows], Any]], ...] = (
    ("pyarrow", "Table", lambda rows: rows.to_arrow()),
    ("pyarrow", "RecordBatchReader", lambda rows: rows.to_batches()),
    ("pandas", "DataFrame", lambda rows: rows.to_pandas()),
    ("polars", "DataFrame", lambda rows: rows.to_polars()),
    ("polars", "LazyFrame", lambda rows: rows.to_lazy_polars()),
    # On the default connection, so that two inputs can be joined and `duckdb.sql` can name them.
    ("duckdb", "DuckDBPyRelation", lambda rows: rows.to_duckdb()),
    ("ray.data", "Dataset", _ray_dataset),
)
