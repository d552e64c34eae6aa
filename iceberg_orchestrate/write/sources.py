"""Rows that other machines write themselves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from ..commit.scratch import Scratch
from ..spec.expressions import TRUE, Expression
from ..spec.manifests import DataFile
from ..storage.state import TableState
from .workers import Workers


class RemoteRows(ABC):
    """Rows that other machines can write into data files themselves. Iterating brings them here instead."""

    within: Expression = TRUE  # a filter that every row has to pass, beside an overwrite's own
    alters_table_first = False  # a change of schema has to be committed before the files can be written

    @property
    @abstractmethod
    def schema(self) -> pa.Schema: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def on_workers(self, memory_bytes: int) -> tuple[Workers, Sequence[Any]] | None:
        """Machines that can merge the rows, each within this budget; and the rows' parts, as jobs there take them."""
        return None

    @abstractmethod
    def write_files(
        self, state: TableState, scratch: Scratch, timezone: str | None, within: Expression
    ) -> list[DataFile]:
        """Uncommitted files, under the schema and spec of `state`."""
