"""Dagster's partition keys as slices of a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from ..errors import InvalidArgument, require_choice
from ..steps.slices import Keys, Slice, Windows
from . import internals
from .internals import Partitions

_ISO_DATE = "%Y-%m-%d"


class Dimension:
    """One partitions definition on one column. It remembers windows, which Dagster is slow to work out."""

    def __init__(self, definition: Partitions, column: str, timezone: str | None) -> None:
        self.definition, self._column, self._timezone = definition, column, timezone
        self._windows: dict[frozenset[str], Any] = {}

    def part(self, keys: Sequence[str]) -> Keys | Windows:
        definition = self.definition
        if not isinstance(definition, dg.TimeWindowPartitionsDefinition):
            return Keys(self._column, tuple(map(str, keys)))
        if (wanted := frozenset(keys)) not in self._windows:
            self._windows[wanted] = tuple(internals.windows_of(definition, keys))
        # Text is compared as ISO dates where the keys are such, so that a month owns all of its days.
        names = () if definition.fmt == _ISO_DATE else tuple(keys)
        return Windows(self._column, self._windows[wanted], names, self._timezone)

    def slices(self, keys: Sequence[str]) -> list[Slice]:
        return [(self.part(keys),)]


class Partitioning:
    """A partitions definition, and the columns that the metadata `partition_expr` ties it to."""

    def __init__(self, definition: Partitions, metadata: Mapping[str, Any], owner: str) -> None:
        self.definition = definition
        columns, timezone = metadata.get("partition_expr"), metadata.get("timezone")
        parts = dimensions_of(definition)
        if isinstance(definition, dg.MultiPartitionsDefinition):
            for name in columns if isinstance(columns, Mapping) else ():
                require_choice(f"partition dimension of {owner}", name, parts)
            example: object = dict.fromkeys(parts, "a_column")
        else:
            columns, example = {"": columns}, "a_column"
        if not isinstance(columns, Mapping) or not all(isinstance(columns.get(name), str) for name in parts):
            raise InvalidArgument(
                f"{owner} is partitioned, and it is not known which column holds its partition keys. Name the column "
                f"in its metadata: {{'partition_expr': {example!r}}}."
            )
        self.dimensions = [Dimension(part, columns[name], timezone) for name, part in parts.items()]

    def slices(self, keys: Sequence[str]) -> list[Slice]:
        """Exactly these keys, also where they do not form a range or a full grid."""
        if not isinstance(self.definition, dg.MultiPartitionsDefinition):
            return self.dimensions[0].slices(keys) if keys else []
        rows: dict[str, list[str]] = {}
        for key in keys:
            first, second = key.split("|")  # in the order of the dimensions' names; Dagster forbids "|" in a key
            rows.setdefault(first, []).append(second)
        grids: dict[tuple[str, ...], list[str]] = {}
        for first, seconds in rows.items():
            grids.setdefault(tuple(sorted(seconds)), []).append(first)
        across, down = self.dimensions
        return [(across.part(firsts), down.part(seconds)) for seconds, firsts in grids.items()]


def dimensions_of(definition: Partitions) -> dict[str, Partitions]:
    if isinstance(definition, dg.MultiPartitionsDefinition):
        return {part.name: part.partitions_def for part in definition.partitions_defs}
    return {"": definition}


def partitions_of(context: internals.Context, metadata: Mapping[str, Any]) -> tuple[Partitioning, list[str]] | None:
    """The partitions that an input or output stands for. None is the whole table."""
    if definition := internals.partitions_definition(context):
        owner = f"The asset {context.asset_key.to_user_string()}" if context.has_asset_key else "The output"
        if context.has_asset_partitions:
            return Partitioning(definition, metadata, owner), list(context.asset_partition_keys)
        if isinstance(context, dg.OutputContext):
            raise InvalidArgument(f"{owner} is partitioned, but this run has no partition. Choose one, or a range.")
    step = internals.Execution.of(context)
    if not context.has_asset_key and "partition_expr" in metadata and step and (found := step.job_partitions()):
        return Partitioning(found[0], metadata, "The job"), found[1]
    return None
