"""Rows that have not been read yet, and the forms that they can be had in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from ..errors import import_extra
from .frames import pandas_frame, polars_frame
from .pushdown.conditions import Condition
from .pushdown.polars_source import lazy_frame


class Rows(ABC):
    """Rows that have not been read yet, such as a scan, a changelog or a query's result.

    Each `to_` method reads them again, from the same snapshot. Any write takes the object as its data, and so does any
    library that takes an Arrow stream.
    """

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The columns, as an Arrow schema."""

    @abstractmethod
    def _tables(self, bounded: bool) -> Iterator[pa.Table]: ...

    def _for_engine(self, names: Sequence[str], condition: Condition) -> Iterator[pa.Table]:
        """A stream of these whole columns. Rows that fail the condition may be left out, and need not be."""
        return (rows.select(names) for rows in self._tables(bounded=True))

    def to_arrow(self) -> pa.Table:
        """Read all rows into an Arrow table."""
        tables = list(self._tables(bounded=False))
        return pa.concat_tables(tables) if tables else self.schema.empty_table()

    def to_batches(self) -> pa.RecordBatchReader:
        """Stream the rows as Arrow batches, in bounded memory."""
        batches = (batch for table in self._tables(bounded=True) for batch in table.to_batches())
        return pa.RecordBatchReader.from_batches(self.schema, batches)

    def to_pandas(self) -> Any:
        """Read all rows into a pandas DataFrame. An integer column with nulls is `Int64`, so that it stays exact."""
        return pandas_frame(self.to_arrow())

    def to_polars(self) -> Any:
        """Read all rows into a Polars DataFrame."""
        return polars_frame(self.to_arrow())

    def to_lazy_polars(self) -> Any:
        """A Polars LazyFrame. A scan reads only the files, row groups and columns that each query of it needs."""
        return lazy_frame(self)

    def to_duckdb(self, connection: Any = None) -> Any:
        """A DuckDB relation. A scan reads only the files, row groups and columns that each query of it needs.

        Args:
            connection: The DuckDB connection to use. By default, DuckDB's default one.
        """
        from .pushdown.duckdb_source import Source  # only here, since Arrow's datasets are slow to import

        return Source(self).relation(import_extra("duckdb", "sql") if connection is None else connection)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_batches().__arrow_c_stream__(requested_schema)


class NoRows(Rows):
    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def _tables(self, bounded: bool) -> Iterator[pa.Table]:
        return iter(())

    def count(self) -> int:
        return 0
