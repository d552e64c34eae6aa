"""One commit's files: their rows, the rows that are set aside, and their batch in the record."""

from __future__ import annotations

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from ..consume.checkpoint import Checkpoint
from ..errors import InvalidRows, Remedy, SchemaMismatch, Setting, UnreadableFile
from ..files.batches import FileBatches, Parts, Purpose
from ..files.listing import ListedFile, looks_the_same
from ..files.options import ReadOptions
from ..files.reader import read_tallied
from ..files.tally import BadRow
from ..spec.expressions import col
from ..spec.metadata import MAIN, now_ms
from ..spec.types import Json
from ..storage.state import TableState
from ..write.companions import QUARANTINE, new_batch_id
from .feeds import Destination, Feed, Reading, SourceMoved, Taken
from .file_record import Entry, write_batch
from .load_logs import open_logs, record_names, stage_bad_rows, update_logs

logger = logging.getLogger("iceberg_orchestrate")

_BAD_ROWS = pa.schema({"file": pa.string(), "line": pa.int64(), "text": pa.string(), "reason": pa.string()})


@dataclass(frozen=True)
class Plan:
    """What a load needs of its NewFiles."""

    name: str
    options: ReadOptions
    file_column: str | None
    sets_aside: bool
    max_bad_share: float | None
    relist: Callable[[], Sequence[ListedFile]]
    without: Callable[[set[str]], Feed]  # the same load, less these files


class _Tally:
    """Bad rows wait on disk, since a whole large file may be bad."""

    def __init__(self) -> None:
        self._spool: IO[bytes] | None = None
        self.begin()

    def begin(self) -> None:
        self.close()
        self.rows: Counter[str] = Counter()
        self.bad_rows: Counter[str] = Counter()
        self.first_bad: dict[str, BadRow] = {}
        self._sizes: list[int] = []

    def good(self, file: str, rows: int) -> None:
        self.rows[file] += rows

    def bad(self, rows: Sequence[BadRow]) -> None:
        for row in rows:
            self.bad_rows[row.file] += 1
            self.first_bad.setdefault(row.file, row)
        self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
        batch = pa.RecordBatch.from_pylist(
            [{name: getattr(r, name) for name in _BAD_ROWS.names} for r in rows], _BAD_ROWS
        )
        self._sizes.append(self._spool.write(batch.serialize()))

    def set_aside(self) -> Iterator[pa.Table]:
        assert self._spool
        self._spool.seek(0)
        for size in self._sizes:
            yield pa.Table.from_batches([pa.ipc.read_record_batch(pa.py_buffer(self._spool.read(size)), _BAD_ROWS)])

    def close(self) -> None:
        if self._spool:
            self._spool.close()
        self._spool = None


class FileLoad(Reading):
    """`adopted` files are recorded, and not read."""

    start: Checkpoint

    def __init__(
        self,
        plan: Plan,
        into: Destination,
        start: Checkpoint,
        known: Mapping[str, Entry],
        files: Sequence[ListedFile],
        adopted: Sequence[ListedFile],
        rest: Feed | None,
    ) -> None:
        self._plan, self._into, self._known, self._files, self._adopted = plan, into, known, files, adopted
        self._tally, self._is_read = _Tally(), not files
        self.start, self.rest, self.is_empty = start, rest, not (files or adopted)
        self.rows = FileBatches(self._read) if files else []
        self.untracked = (plan.file_column,) if plan.file_column else ()
        self._earlier = [known[file.name] for file in files if file.name in known]
        if into.taken is Taken.ADDED and (replaced := [entry.file for entry in self._earlier if entry.rows]):
            self.replaces = col(str(plan.file_column)).isin(replaced)

    def _read(self, purpose: Purpose) -> Parts:
        plan, inputs = self._plan, [file.input for file in self._files]
        batches = read_tallied(
            inputs,
            _judged_by(self._into) if plan.sets_aside else self._into.schema,
            plan.options,
            self._tally,
            sets_aside=plan.sets_aside,
            file_column=plan.file_column,
        )
        try:
            yield from batches._read(purpose)
        except UnreadableFile:
            self._require_unmoved()  # half a file is often a malformed one
            raise
        self._require_unmoved()
        self._require_few_bad_rows()
        self._is_read = True

    def _require_unmoved(self) -> None:
        if not (doubted := [file for file in self._files if not looks_the_same(file)]):
            return
        listed = {(file.path, file.size, file.version) for file in self._plan.relist()}
        if moved := {file.name for file in doubted if (file.path, file.size, file.version) not in listed}:
            cause = f"{min(moved)} was changed or removed while it was read"
            logger.warning("%s, and is left for a later load.", cause)
            raise SourceMoved(f"{cause}. Nothing was written. Load again.", self._plan.without(moved))

    def _require_few_bad_rows(self) -> None:
        limit, tally = self._plan.max_bad_share, self._tally
        for file, bad in tally.bad_rows.items() if limit is not None else ():
            total, first = bad + tally.rows[file], tally.first_bad[file]
            if limit is not None and bad / total > limit:
                raise InvalidRows(
                    f"{bad:,} of the {total:,} rows of {file} are bad, which is more than {limit * 100:g}%. Nothing "
                    f"was written. The first is in line {first.line}: {first.reason}",
                    Remedy("Correct or remove the file, or raise {}.", Setting("max_bad_share")),
                )

    def finish(self, state: TableState) -> Json:
        assert self._is_read
        backend, start, tally = self._into.handle.backend, self.start.value, self._tally
        batch, run, now = new_batch_id(), self._into.run, now_ms()
        column = state.metadata.schema.by_name.get(self._plan.file_column or "")
        if column and str(column.field.type) != "string":
            raise SchemaMismatch(f"{column.name!r} cannot hold a file's name, as it is not text. Name another column.")

        def entry(file: ListedFile, column_id: int | None, rows: int | None, bad_rows: int | None) -> Entry:
            known_by = file.name, file.size, file.version, None if file.target == file.name else file.target
            return Entry(
                *known_by, column_id, rows, bad_rows, now, run.id if run else None, batch, start and start["batch"]
            )

        column_id = column.id if column else None
        entries = [entry(f, column_id, tally.rows[f.name], tally.bad_rows[f.name]) for f in self._files]
        entries += [entry(file, None, None, None) for file in self._adopted]
        open_logs(backend, state, with_quarantine=self._plan.sets_aside)
        if tally.bad_rows:
            stage_bad_rows(backend, state, batch, tally.set_aside())
        root = start["root"] if start else batch
        changes_quarantine = tally.bad_rows or any(earlier.bad_rows for earlier in self._earlier)
        return write_batch(backend, state, start, entries, root) | {
            "root": root,
            "batch": batch,
            "bad": batch if changes_quarantine else start and start["bad"],
            "files": len(self._known) + len(entries) - len(self._earlier),
            "more": self.rest is not None,
        }

    def committed(self) -> None:
        into, tally = self._into, self._tally
        if into.branch == MAIN:
            # An overwrite of all rows ends the other records too.
            others = record_names(into.state) if into.state and into.taken is Taken.WHOLE else set()
            update_logs(into.handle, {self._plan.name, *others})
        if first := next(iter(tally.first_bad.values()), None):
            when = "" if into.branch == MAIN else ", once the branch is published"
            logger.warning(
                "%s bad row(s) go to %s%s. The first is in %s, line %d.",
                *(f"{tally.bad_rows.total():,}", into.handle.name + QUARANTINE, when, first.file, first.line),
            )

    def figures(self) -> Mapping[str, int]:
        return {"loaded_files": len(self._files), "bad_rows": self._tally.bad_rows.total()}

    def close(self) -> None:
        self._tally.close()


def _judged_by(into: Destination) -> pa.Schema | None:
    """A merge needs a row's key and order. A delete needs nothing else, and must not be set aside for lacking it."""
    if into.schema is None or into.rules is None:
        return into.schema
    needed, has_deletes = {*into.rules.on, *into.rules.order_by}, into.rules.delete_when is not None
    if into.state and not into.rules.on:
        schema = into.state.metadata.schema
        needed.update(schema.by_id[number].name for number in schema.identifier_ids)
    return pa.schema(f.with_nullable(f.name not in needed and (f.nullable or has_deletes)) for f in into.schema)
