"""Changes to a table's schema, partitioning, sort order, properties and format version."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ..errors import InvalidArgument, Remedy, Setting
from ..spec import evolution
from ..spec.java_rules import require_loadable
from ..spec.metadata import FORMAT_VERSIONS, TableMetadata, as_properties
from ..spec.partitioning import as_list, build_sort_order, build_spec, keep_v1_positions
from ..spec.types import Schema
from ..spec.updates import Update, change_properties, change_sort_order, change_spec, upgrade_format
from .new_rows import schema_updates
from .unit_of_work import Alteration


def partitioning_updates(metadata: TableMetadata, partition_by: Sequence[str]) -> list[Update]:
    earlier = [*metadata.specs.values(), metadata.spec]
    spec = build_spec(as_list(partition_by), metadata.schema, earlier, metadata.last_partition_id)
    if metadata.format_version == 1:
        spec = keep_v1_positions(spec, metadata.spec, metadata.last_partition_id)
    require_loadable(metadata, metadata.schema, spec)
    return change_spec(metadata, spec)


class Alterations(ABC):
    """Changes to a table's definition. On a Table each commits at once; in a transaction, with the rest."""

    @abstractmethod
    def _alter(self, alteration: Alteration) -> None: ...

    def _alter_schema(self, change: Callable[..., Schema], *arguments: Any) -> None:
        self._alter(lambda metadata: schema_updates(metadata, change(metadata, *arguments)))

    def add_column(
        self, name: str, type: str | pa.DataType, *, doc: str | None = None, default: Any = None, required: bool = False
    ) -> None:
        """The name "a.b" adds a field to the struct `a`. A default, which old rows read too, needs format version 3."""
        self._alter_schema(evolution.add_column, name, type, doc, default, required)

    def rename_column(self, name: str, new_name: str) -> None:
        self._alter_schema(evolution.rename_column, name, new_name)

    def drop_column(self, name: str) -> None:
        self._alter_schema(evolution.drop_column, name)

    def widen_column(self, name: str, type: str | pa.DataType) -> None:
        self._alter_schema(evolution.widen_column, name, type)

    def make_optional(self, name: str) -> None:
        self._alter_schema(evolution.make_optional, name)

    def set_partitioning(self, partition_by: Sequence[str]) -> None:
        """For new files. Old ones stay as they are until a compaction moves them."""
        self._alter(lambda metadata: partitioning_updates(metadata, partition_by))

    def set_sort_order(self, sort_by: Sequence[str]) -> None:
        self._alter(lambda metadata: change_sort_order(metadata, build_sort_order(as_list(sort_by), metadata.schema)))

    def set_properties(self, properties: Mapping[str, Any]) -> None:
        """A value of None removes the property."""
        if "format-version" in properties:
            raise InvalidArgument(
                "format-version is not a property.", Remedy("Change it with {}.", Setting("table.upgrade_format()"))
            )
        removals = {key: None for key, value in properties.items() if value is None}
        self._alter(lambda metadata: change_properties(metadata, {**as_properties(properties), **removals}))

    def upgrade_format(self, format_version: int) -> None:
        """There is no way back, so check first that every engine that reads the table knows the new version."""

        def alteration(metadata: TableMetadata) -> list[Update]:
            if format_version not in FORMAT_VERSIONS or format_version < metadata.format_version:
                raise InvalidArgument(
                    f"A table of format version {metadata.format_version} cannot change to {format_version!r}. "
                    f"Give a higher version, up to {FORMAT_VERSIONS[-1]}."
                )
            return [upgrade_format(format_version)] if format_version > metadata.format_version else []

        self._alter(alteration)
