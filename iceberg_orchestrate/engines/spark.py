"""A PySpark DataFrame as a step's output.

Spark writes the data files itself, by appending to a branch that exists only for that. We then commit those files
like any others, so the Run's tags and write key, an overwrite's filter, audits and consumers all work as usual.
"""

from __future__ import annotations

import logging
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from ..catalog.base import Handle
from ..commit.attempt import Attempt
from ..commit.change import Change
from ..commit.loop import commit
from ..commit.refs import drop_ref
from ..commit.scratch import Scratch
from ..commit.snapshots import new_snapshot_id, stage_snapshot
from ..commit.staged import SPARK_BRANCH_PREFIX
from ..errors import CommitConflict, ConfigurationError, IcebergError, InvalidArgument, InvalidRows, SchemaMismatch
from ..scan.changes import Changes
from ..spec.arrow_types import arrow_children, primitive_from_arrow
from ..spec.expressions import TRUE, Expression
from ..spec.manifests import DataFile
from ..spec.metadata import Ref
from ..spec.types import Field, Primitive, Schema, can_promote, children
from ..spec.updates import set_ref
from ..storage.state import TableState
from ..write.audit import STAGING_KEPT_FOR_MS
from ..write.conform import conform
from ..write.new_rows import schema_updates
from ..write.sources import RemoteRows

logger = logging.getLogger("iceberg_orchestrate")

CATALOG_PROPERTY = "spark.catalog-name"  # what Spark calls our catalog, if not by our name for it


class SparkRows(RemoteRows):
    """Close it after the commit: until then the branch is what keeps expiry from the files."""

    alters_table_first = True

    def __init__(self, frame: Any, handle: Handle) -> None:
        self._frame, self._handle = frame, handle
        self._spark_catalog = handle.backend.properties.get(CATALOG_PROPERTY, handle.backend.name)
        self._branch: str | None = None

    @property
    def schema(self) -> pa.Schema:
        # Spark marks a column as never null when it can prove that of this frame. That is no rule for the table.
        return pa.schema(field.with_nullable(True) for field in self._frame.limit(0).toArrow().schema)

    def __iter__(self) -> Iterator[pa.Table]:
        yield self._frame.toArrow()

    def write_files(
        self, state: TableState, scratch: Scratch, timezone: str | None, within: Expression
    ) -> list[DataFile]:
        session, schema = self._frame.sparkSession, state.metadata.schema
        if not session.conf.get(f"spark.sql.catalog.{self._spark_catalog}", None):
            raise ConfigurationError(
                f"The Spark session has no catalog {self._spark_catalog!r} to write {state.name} through. Configure "
                f"spark.sql.catalog.{self._spark_catalog} on the same catalog, or name Spark's with {CATALOG_PROPERTY}."
            )
        frame = self._fitted(schema, timezone)
        self._branch = branch = f"{SPARK_BRANCH_PREFIX}{uuid.uuid4().hex[:12]}"
        start = commit(self._handle, partial(_open_branch, branch, state), table_uuid=state.metadata.uuid).result
        name = ".".join(map(_quoted, (self._spark_catalog, *self._handle.identifier)))
        session.catalog.refreshTable(name)
        frame.writeTo(f"{name}.branch_{branch}").append()
        staged = self._handle.load()
        head = staged.metadata.existing_head(branch)
        assert head
        changes = Changes(staged, () if head.id == start else (head,))
        files = [task.file._replace(first_row_id=None) for task in changes.appended()._tasks()]
        if within is not TRUE and (outside := changes.appended().count() - changes.appended(within).count()):
            raise InvalidRows(
                f"{outside:,} row(s) lie outside the filter `{within}`. Nothing was written. Filter the DataFrame to "
                "the rows that this write replaces, or widen the filter."
            )
        return files

    def close(self) -> None:
        try:
            if self._branch:
                commit(self._handle, partial(drop_ref, name=self._branch, kind="branch"))
        except IcebergError as error:
            logger.warning("The branch %r of %s is left for expiry to drop: %s", self._branch, self._handle.name, error)

    def _fitted(self, schema: Schema, timezone: str | None) -> Any:
        """Spark would shift a naive time by its session's zone, and round a double into an integer, without a word."""
        if timezone:
            raise InvalidArgument("timezone= does not apply to a Spark DataFrame. Convert the column in Spark.")
        given = self.schema
        conform(given.empty_table(), schema.fields)
        for field in (f for f in schema.fields if f.name in given.names):
            _require_no_loss(given.field(field.name).type, field, field.name)
        from pyspark.sql.functions import col, lit

        columns = (col(_quoted(name)) if name in given.names else lit(None).alias(name) for name in schema.names)
        return self._frame.select(*columns)


def _open_branch(branch: str, wanted: TableState, attempt: Attempt) -> int:
    """Spark can only write columns that the table has, so a change of schema is committed here, ahead of the data."""
    if wanted.metadata.schema.id not in attempt.metadata.schemas:
        attempt.apply(schema_updates(attempt.metadata, wanted.metadata.schema))
    if (attempt.metadata.schema, attempt.metadata.spec) != (wanted.metadata.schema, wanted.metadata.spec):
        raise CommitConflict(f"The definition of {wanted.name} has just changed, and nothing was written. Try again.")
    # A ref's age is its snapshot's, so the branch starts with a new one.
    start = stage_snapshot(attempt, branch, Change(), new_snapshot_id(), {})
    attempt.apply([set_ref(branch, Ref(start.id, "branch", max_ref_age_ms=STAGING_KEPT_FOR_MS))])
    return start.id


def _require_no_loss(given: pa.DataType, field: Field, name: str) -> None:
    """By type alone, since the values are on Spark's executors. Spark itself refuses a number that overflows."""
    inner = {f.name: f.type for f in arrow_children(given)}
    for child in children(field.type):
        if child.name in inner:
            _require_no_loss(inner[child.name], child, f"{name}.{child.name}")
    have, want = primitive_from_arrow(given, 2), field.type
    if have is None or not isinstance(want, Primitive) or have == want or can_promote(have, want, 2):
        return
    if (have.name, want.name) not in (("long", "int"), ("string", "uuid"), ("binary", "fixed")):
        raise SchemaMismatch(f"Column {name!r} is {want} in the table and {have} in the DataFrame. Cast it in Spark.")


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
