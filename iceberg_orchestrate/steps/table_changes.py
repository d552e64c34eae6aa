"""Creating, altering, renaming and dropping a table, and deleting rows, so that a retry does none of it twice.

In each outcome, `skipped` says that the run had done the work before.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ..api.catalog import Catalog
from ..api.table import Table
from ..api.transaction import Audit
from ..catalog.base import parse_identifier
from ..commit.attempt import Attempt
from ..commit.loop import commit
from ..commit.refs import drop_ref
from ..commit.rerun import earlier_write
from ..commit.snapshots import write_base
from ..errors import (
    AlreadyExists,
    InvalidArgument,
    NoSuchSnapshot,
    NoSuchTable,
    Remedy,
    Setting,
    UnsafeOperation,
    require_choice,
)
from ..maintenance.expiry import require_gc
from ..run import FormatVersion, Run
from ..scan.table_scan import Scan, bind_filter
from ..spec.declared import Declaration, as_schema, parse_type, require_nanoseconds_kept
from ..spec.expressions import Expression
from ..spec.metadata import MAIN, to_ms
from ..spec.types import OPAQUE, parse_primitive
from ..storage.redaction import redact
from ..write.alterations import Alterations
from ..write.pending import PendingWrite, commit_pending
from ..write.unit_of_work import Alteration
from .receipts import Receipt
from .result import StepResult

Outcome = dict[str, Any]

_NEW_COLUMN_KEYS = ("name", "type", "doc", "default", "required", "key")


def create_table(
    catalog: Catalog,
    name: str,
    schema: Declaration,
    *,
    partition_by: Sequence[str] = (),
    sort_by: Sequence[str] = (),
    properties: Mapping[str, Any] | None = None,
    format_version: FormatVersion = 2,
    if_not_exists: bool = False,
    run: Run | None = None,
) -> Outcome:
    """A table that is there is left as it is. That is an error, unless `run` made it or `if_not_exists` is set."""
    receipt = run and Receipt.of(run, schema, partition_by, sort_by, properties, format_version)
    settings = {**(properties or {}), **(receipt.added_to({}) if receipt else {})}
    try:
        catalog.create_table(name, schema, partition_by, sort_by, settings, format_version)
    except AlreadyExists:
        if (found := _properties(catalog, name)) is None:  # a view has the name
            raise
        is_ours = bool(receipt and (receipt.has_request(found) or receipt.has_generation(found)))
        if not (is_ours or if_not_exists):
            raise AlreadyExists(
                f"Catalog {catalog.name!r} already has {name!r}.",
                Remedy("Choose another name, or keep that table with {}.", Setting("if_not_exists", True)),
            ) from None
        return {"table": name, "changed": is_ours, "skipped": is_ours}
    return {"table": name, "changed": True, "skipped": False}


@dataclass(frozen=True, kw_only=True)
class TableChanges:
    """Made in the order of these fields, so all that follows a rename uses the new name. None leaves a layout as is."""

    format_version: FormatVersion | None = None
    rename_columns: Mapping[str, str] = field(default_factory=dict)
    add_columns: Sequence[Mapping[str, Any]] = ()
    widen_columns: Mapping[str, Any] = field(default_factory=dict)
    make_optional: Sequence[str] = ()
    partition_by: Sequence[str] | None = None
    sort_by: Sequence[str] | None = None
    drop_columns: Sequence[str] = ()
    set_properties: Mapping[str, Any] = field(default_factory=dict)
    unset_properties: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("rename_columns", "widen_columns", "set_properties"):
            if not isinstance(getattr(self, name), Mapping):
                raise InvalidArgument(f"{name} is not a dict. Give one, with the names as its keys.")
        for column in self.add_columns:
            if not isinstance(column, Mapping) or not isinstance(column.get("name"), str) or not column.get("type"):
                raise InvalidArgument(f"{column!r:.80} is not a column. Give {{'name': 'note', 'type': 'string'}}.")
            for key in column:
                require_choice("key of a new column", key, _NEW_COLUMN_KEYS)
            if column.get("key"):
                raise InvalidArgument(f"{column['name']!r} cannot be added as a key. Declare keys with a new table.")
        if both := [key for key in self.unset_properties if key in self.set_properties]:
            raise InvalidArgument(f"The property {both[0]!r} is both set and unset. Choose one.")
        if not self.in_words():
            raise InvalidArgument("No change to the table was given. Name a column, a layout or a property to change.")

    def in_words(self) -> list[str]:
        """A phrase for each change. A property's value is left out, since it may be a secret."""
        layouts = {"partition": self.partition_by, "sort": self.sort_by}
        return [
            *([] if self.format_version is None else [f"use format version {self.format_version}"]),
            *(f"rename {old!r} to {new!r}" for old, new in self.rename_columns.items()),
            *(f"add {column['name']!r}" for column in self.add_columns),
            *(f"widen {name!r} to {kind}" for name, kind in self.widen_columns.items()),
            *(f"make {name!r} optional" for name in self.make_optional),
            *(f"{verb} by {', '.join(terms) or 'nothing'}" for verb, terms in layouts.items() if terms is not None),
            *(f"drop {name!r}" for name in self.drop_columns),
            *(f"set {key}" for key in self.set_properties),
            *(f"unset {key}" for key in self.unset_properties),
        ]

    def make_on(self, table: Alterations) -> None:
        """Drops come late, since a column has to leave the partitioning and the sort order first."""
        if self.format_version is not None:
            table.upgrade_format(self.format_version)
        for old, new in self.rename_columns.items():
            table.rename_column(old, new)
        for column in self.add_columns:
            notes = {key: column[key] for key in ("doc", "default", "required") if column.get(key) is not None}
            table.add_column(column["name"], _column_type(column["type"]), **notes)
        for name, kind in self.widen_columns.items():
            table.widen_column(name, _column_type(kind))
        for name in self.make_optional:
            table.make_optional(name)
        if self.partition_by is not None:
            table.set_partitioning(self.partition_by)
        if self.sort_by is not None:
            table.set_sort_order(self.sort_by)
        for name in self.drop_columns:
            table.drop_column(name)
        table.set_properties({**self.set_properties, **dict.fromkeys(self.unset_properties)})


def _column_type(kind: Any) -> Any:
    """A primitive stays text, since Arrow has no type for some and would round others to suit the format version."""
    if not isinstance(kind, str) or ("<" not in kind and parse_primitive(kind).name in OPAQUE):
        return kind
    checked = parse_type(kind)
    return checked if "<" in kind else kind


@dataclass(frozen=True)
class _InAttempt(Alterations):
    attempt: Attempt

    def _alter(self, alteration: Alteration) -> None:
        self.attempt.apply(alteration(self.attempt.metadata))


def alter_table(table: Table, changes: TableChanges, *, run: Run | None = None, dry_run: bool = False) -> Outcome:
    """All the changes in one commit, or none. The schema cannot show a retry its work: a swap of names looks undone."""
    receipt = run and Receipt.of(run, changes)

    def operation(attempt: Attempt) -> Outcome:
        found, staged = attempt.metadata.properties, _InAttempt(attempt)
        if receipt and (receipt.has_request(found) or receipt.has_generation(found)):
            return {"changed": True, "skipped": True}
        added = [column for column in changes.add_columns if "_ns" in str(column["type"]).lower()]
        declared = as_schema([{"name": column["name"], "type": column["type"]} for column in added])
        require_nanoseconds_kept(declared, changes.format_version or attempt.metadata.format_version)
        changes.make_on(staged)
        if receipt and attempt.updates:
            staged.set_properties(receipt.added_to(found))
        attempt.needs_receipt = True
        return {"changed": bool(attempt.updates), "skipped": False}

    handle = table._writable
    done = operation(Attempt(handle.load(), {})) if dry_run else commit(handle, operation).result
    return {"table": table.name, **done, "changes": changes.in_words()}


def rename_table(catalog: Catalog, name: str, new_name: str, *, run: Run | None = None) -> Outcome:
    """With a run, the table gets a receipt before it moves, which tells it from any other table of the new name."""
    if parse_identifier(name) == parse_identifier(new_name):
        raise InvalidArgument(f"{name!r} has that name already. Give another.")
    outcome = {"table": new_name, "old_name": name, "changed": True}
    receipt, there = run and Receipt.of(run, name, new_name), _properties(catalog, new_name)
    if receipt and there and receipt.has_request(there):
        # After a deliberate re-run, a table under the old name is new work, which must not be reported as done.
        is_retry = receipt.has_generation(there)
        if is_retry or not catalog.table_exists(name):
            return outcome | {"skipped": True}
    table = catalog.load_table(name)
    if there is not None:
        raise AlreadyExists(f"Catalog {catalog.name!r} already has {new_name!r}. Drop it, or choose another name.")
    if receipt:
        table.set_properties(receipt.added_to(_properties(catalog, name) or {}))
    catalog.rename_table(name, new_name)
    return outcome | {"skipped": False}


def _properties(catalog: Catalog, name: str) -> Mapping[str, str] | None:
    """With the hidden ones. None if there is no such table."""
    try:
        return catalog.table(name)._handle.load().metadata.properties
    except NoSuchTable:
        return None


@dataclass(frozen=True)
class Found:
    """A table or a branch, as it was seen. A later one of the same name has another `identity`."""

    identity: str
    snapshot_id: str | None
    metadata_location: str
    updated_ms: int

    def require_unchanged_since(self, first_try: datetime, name: str) -> None:
        """For a retry that has no record of what its first try saw."""
        if self.updated_ms >= to_ms(first_try, "first_try"):
            raise UnsafeOperation(
                f"{name} has changed since this drop was first tried, so it may have been re-created. Nothing was "
                "dropped. Check it, and clear the task to drop it."
            )


@dataclass(frozen=True)
class Drop:
    """A table or, with `branch`, one of its branches. Only `purge` deletes data files."""

    table: str
    branch: str | None = None
    purge: bool = False

    def __post_init__(self) -> None:
        if self.purge and self.branch is not None:
            raise InvalidArgument(
                "A branch shares its files with the table, so it cannot be purged.",
                Remedy("Leave out {}: expiry deletes the files that only the branch used.", Setting("purge")),
            )

    def __str__(self) -> str:
        return self.table if self.branch is None else f"the branch {self.branch!r} of {self.table}"

    def find(self, catalog: Catalog, if_exists: bool) -> Found | None:
        """What would be dropped, after the checks that dropping it makes."""
        try:
            state = catalog.table(self.table)._handle.load()
            if self.branch is not None:
                drop_ref(Attempt(state, {}), self.branch, "branch")
        except (NoSuchTable, NoSuchSnapshot) as error:
            if if_exists:
                return None
            if isinstance(error, NoSuchSnapshot):
                raise
            remedy = Remedy(
                "Check the name against {}, or allow that with {}.",
                Setting("catalog.list_tables()"),
                Setting("if_exists", True),
            )
            raise NoSuchTable(error.cause, remedy) from None
        if self.purge:
            require_gc(state, "purging")
        metadata = state.metadata
        head = metadata.head(self.branch or MAIN)
        snapshot_id = str(head.id) if head else None
        identity = metadata.uuid if self.branch is None else f"{metadata.uuid}/{snapshot_id}"
        return Found(identity, snapshot_id, redact(state.metadata_location, {}), metadata.document["last-updated-ms"])

    def apply(self, catalog: Catalog, found: Found) -> None:
        """Refused if the name has come to stand for something else, as it may while a person is asked."""
        if (now := self.find(catalog, if_exists=False)) and now.identity != found.identity:
            raise UnsafeOperation(f"Nothing was dropped, since {self} changed meanwhile. Check it, and try again.")
        if self.branch is None:
            catalog.drop_table(self.table, purge=self.purge)
        else:
            catalog.table(self.table).drop_branch(self.branch)

    def outcome(self, dropped: Found | None, skipped: bool = False) -> Outcome:
        """It names what can bring a mistake back: the last metadata file, and the head."""
        return {
            "table": self.table,
            "branch": self.branch,
            "changed": dropped is not None,
            "skipped": skipped,
            "purged": self.purge and dropped is not None,
            "snapshot_id": dropped and dropped.snapshot_id,
            "metadata_location": dropped and dropped.metadata_location,
        }


def rows_to_delete(table: Table, where: str | Expression, branch: str, run: Run) -> int | None:
    """How many rows `delete_rows` would delete now. None if the run has done it before."""
    state = table._writable.load()
    head, schema = write_base(state.metadata, branch), state.metadata.schema
    if earlier_write(state, head, run, "delete", False, "skip"):
        return None
    return Scan(state, head, schema.fields, bind_filter(where, schema)).count()


def delete_rows(table: Table, where: str | Expression, branch: str, run: Run, audit: Audit = None) -> StepResult:
    handle = table._writable
    write = PendingWrite(handle, handle.load(), "delete", run, branch, "skip", audit)
    try:
        write.delete(where)
        done = commit_pending([write])
    finally:
        write.discard()
    return StepResult(table.name, branch, done.states[0], done.result[0])
