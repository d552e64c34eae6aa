"""Changes to a table's schema, partitioning, sort order, properties and format version."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ..errors import InvalidArgument, Remedy, Setting
from ..run import FormatVersion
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
        """Add a column. Existing rows read it as null, or as its default.

        Args:
            name: Its name. "address.city" adds a field to the struct `address`.
            type: An Arrow type, or the Iceberg name of a primitive one, such as "long" or "decimal(9, 2)".
            doc: Its description.
            default: The value for existing rows, and for new ones that lack it. It needs format version 3.
            required: Refuse nulls. It needs a `default`.

        Raises:
            SchemaMismatch: The name is taken, in any letter case, or the column is required and has no default.
        """
        self._alter_schema(evolution.add_column, name, type, doc, default, required)

    def rename_column(self, name: str, new_name: str) -> None:
        """Rename a column. No data file is rewritten.

        Args:
            name: The column. A struct's field is named like "address.city".
            new_name: Its new name, without that of its struct.

        Raises:
            UnknownColumn: The table has no such column.
            SchemaMismatch: The new name is taken, in any letter case.
        """
        self._alter_schema(evolution.rename_column, name, new_name)

    def drop_column(self, name: str) -> None:
        """Remove a column from the schema. Its values stay in the existing data files.

        Args:
            name: The column.

        Raises:
            UnknownColumn: The table has no such column.
            SchemaMismatch: It is the only column, or part of the partitioning, the sort order or the identifier.
        """
        self._alter_schema(evolution.drop_column, name)

    def widen_column(self, name: str, type: str | pa.DataType) -> None:
        """Give a column a wider type: int to long, float to double, or a decimal with more digits.

        Args:
            name: The column.
            type: An Arrow type, or an Iceberg type's name, such as "long".

        Raises:
            UnknownColumn: The table has no such column.
            SchemaMismatch: Iceberg does not allow this change of type.
        """
        self._alter_schema(evolution.widen_column, name, type)

    def make_optional(self, name: str) -> None:
        """Allow nulls in a required column.

        Args:
            name: The column.

        Raises:
            UnknownColumn: The table has no such column.
            SchemaMismatch: It is a map's key, or part of the table's identifier.
        """
        self._alter_schema(evolution.make_optional, name)

    def set_partitioning(self, partition_by: Sequence[str]) -> None:
        """Change how new files are partitioned. Existing files stay as they are until a compaction rewrites them.

        Args:
            partition_by: Columns or transforms, such as `["month(at)", "bucket(4, id)"]`. Empty for none.

        Raises:
            UnknownColumn: The table has no such column.
        """
        self._alter(lambda metadata: partitioning_updates(metadata, partition_by))

    def set_sort_order(self, sort_by: Sequence[str]) -> None:
        """Change the order of the rows in new files.

        Args:
            sort_by: Columns or transforms, such as `["region", "at desc nulls last"]`. Empty for none.

        Raises:
            UnknownColumn: The table has no such column.
        """
        self._alter(lambda metadata: change_sort_order(metadata, build_sort_order(as_list(sort_by), metadata.schema)))

    def set_properties(self, properties: Mapping[str, Any]) -> None:
        """Set or remove table properties. Those that are not named stay as they are.

        Args:
            properties: The new value of each. None removes it.

        Raises:
            InvalidArgument: One is `format-version`. Use `upgrade_format` for that.
        """
        if "format-version" in properties:
            raise InvalidArgument(
                "format-version is not a property.", Remedy("Change it with {}.", Setting("table.upgrade_format()"))
            )
        removals = {key: None for key, value in properties.items() if value is None}
        self._alter(lambda metadata: change_properties(metadata, {**as_properties(properties), **removals}))

    def upgrade_format(self, format_version: FormatVersion) -> None:
        """Raise the Iceberg format version. There is no way back, so check that all the table's readers support it.

        Args:
            format_version: The new version.

        Raises:
            InvalidArgument: It is unknown, or lower than the table's.
        """

        def alteration(metadata: TableMetadata) -> list[Update]:
            if format_version not in FORMAT_VERSIONS or format_version < metadata.format_version:
                raise InvalidArgument(
                    f"A table of format version {metadata.format_version} cannot change to {format_version!r}. "
                    f"Give a higher version, up to {FORMAT_VERSIONS[-1]}."
                )
            return [upgrade_format(format_version)] if format_version > metadata.format_version else []

        self._alter(alteration)
