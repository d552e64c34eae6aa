"""Definitions under which Java, and so Spark, Trino and Flink, could not load a table or would miss its rows."""

from __future__ import annotations

from collections.abc import Iterable

from ..errors import Remedy, SchemaMismatch, Setting
from .metadata import TableMetadata
from .partitioning import PartitionSpec
from .types import DATE, Schema

STRICT = "orchestrate.keep-older-java"


def name_clashes(schema: Schema, specs: Iterable[PartitionSpec]) -> dict[str, str]:
    """For each column that has the name of another column's partition field, the name of that other column.

    Java binds every spec that the table ever had to the current schema.
    """
    return {
        f.name: schema.by_id[f.source_id].name
        for spec in specs
        for f in spec.fields
        if f.source_id in schema.by_id and f.name in schema.by_name and schema.by_name[f.name].id != f.source_id
    }


def require_loadable(metadata: TableMetadata, schema: Schema, spec: PartitionSpec | None = None) -> None:
    """Only what the change brings is refused, so a table that is already at fault can be mended."""
    specs = list(metadata.specs.values())
    known = name_clashes(metadata.schema, specs)
    for name, source in name_clashes(schema, [*specs, spec or metadata.spec]).items():
        if name not in known:
            raise SchemaMismatch(
                f"A column cannot be named {name!r}: the table has, or once had, a partition field of that name on "
                f"{source!r}, and Spark, Trino and Flink could no longer load it. Give the column another name."
            )


def risks_for_older_java(metadata: TableMetadata, schema: Schema) -> list[str]:
    """What the spec allows and Java 1.12 reads, but some of the Java libraries inside other engines do not."""
    before, messages = metadata.schema, []
    for f in (f for spec in metadata.specs.values() for f in spec.fields if f.source_id not in schema.by_id):
        if f.source_id in before.by_id:
            messages.append(
                f"The table was once partitioned by {before.by_id[f.source_id].name!r}. Without that column, Trino 476 "
                "and other engines on an Iceberg library before 1.12 cannot read it, and adding it again does not help."
            )
        if f.name in schema.by_name and (f.name not in before.by_name or f.source_id in before.by_id):
            messages.append(
                f"The column {f.name!r} has the name of a former partition field, so engines on an Iceberg library "
                "before 1.11 cannot load the table. If you use one, rename the column."
            )
    return messages


def require_no_risk_if_strict(metadata: TableMetadata, risks: list[str]) -> None:
    """Such a change is right for a table that only newer engines read, so it is refused only on request."""
    if risks and metadata.flag(STRICT, False):
        raise SchemaMismatch(f"{risks[0]} Nothing was changed, since {STRICT} is true. Keep the columns as they are.")


def require_no_stored_dates(metadata: TableMetadata, schema: Schema) -> None:
    """The spec lets a date become a timestamp, but Java takes the days in old files and bounds for microseconds.

    Every snapshot counts, since a rollback or a branch reads its files under the current schema.
    """
    for column in metadata.schema.by_id.values():
        now = schema.by_id.get(column.id)
        if column.field.type != DATE or now is None or now.field.type == DATE:
            continue
        for snapshot in metadata.snapshots.values():
            then = metadata.schemas.get(snapshot.document.get("schema-id", -1))
            if snapshot.summary.get("total-data-files") != "0" and (then is None or column.id in then.by_id):
                raise SchemaMismatch(
                    f"Column {column.name!r} cannot change from date to {now.field.type}, since files hold its "
                    "dates, and Spark, Trino and Flink would skip or misread their rows.",
                    Remedy(
                        "Add a new column instead, or overwrite the table with the converted rows and {}.",
                        Setting("replace_schema", True),
                    ),
                )
