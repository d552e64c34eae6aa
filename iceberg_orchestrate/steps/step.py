"""The Step: inputs, outputs and their Runs. A host declares them, and hands over the data. All else happens here."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import pyarrow as pa

from ..commit.checkpoints import carries_checkpoint
from ..commit.snapshots import write_base
from ..consume.checkpoint import Checkpoint, read_checkpoint
from ..consume.consumer import Batch, Consumer, Polled, poll
from ..errors import ConsumerGap, InvalidArgument, Remedy, Setting, UnknownColumn, UnsafeOperation, did_you_mean
from ..ingest.feeds import Feed, Position, Reading, drain
from ..scan.changes import Changes
from ..scan.rows import NoRows, Rows
from ..scan.table_scan import Scan
from ..spec.arrow_types import arrow_schema
from ..spec.expressions import Expression
from ..spec.filter_parser import as_expression
from ..storage.state import TableState
from ..write.pending import PendingWrite, commit_pending
from ..write.results import WriteResult, result_of
from . import drafts, feeding, guards, retries, rollups, writing
from .actions import Append, Merge, Overwrite
from .declarations import declare
from .inputs import Followed, Input
from .output import Output
from .result import StepResult
from .versions import TableVersion, readable_branch

logger = logging.getLogger("iceberg_orchestrate")

_TOGETHER = Setting("together", True)
_After = Literal["retry", "re-run"] | None


@dataclass
class _Kept:
    """What a step has read of one output's table, and so has to commit with its rows."""

    state: TableState | None
    batches: list[Batch] = field(default_factory=list)
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    own_reads: list[Expression] = field(default_factory=list)

    @property
    def moves_checkpoint(self) -> bool:
        return any(mark.advance.moves for mark in self.checkpoints.values())


class Step:
    """One attempt. `declared` gives the outputs as they are known before the step runs; a plain step never asks."""

    def __init__(
        self,
        declared: Callable[[], Sequence[Output]],
        *,
        full_refresh: bool = False,
        incremental_inputs: Sequence[str] = (),
        commits_together: bool = True,  # or else one output after the other, as the host is given them
    ) -> None:
        self._declared, self.full_refresh, self._commits_together = declared, full_refresh, commits_together
        self._unread = set(incremental_inputs)
        self._inputs: dict[str, TableVersion] = {}
        self._followed: list[tuple[Followed, Polled]] = []
        self._kept: dict[tuple[str, str], _Kept] = {}
        self._loaded: dict[tuple[str, str], TableState | None] = {}
        self._readings: dict[tuple[str, str], Reading] = {}  # of the outputs that are given a feed
        self._accumulated: str | None = None  # an input that has all that its incremental maker ever got
        self._retaken: set[tuple[str, str]] | None = None
        self._reads_own = self._has_chosen = self.is_in_users_hands = False

    @cached_property
    def outputs(self) -> Sequence[Output]:
        return self._declared()

    # Reading

    def read(self, source: Input) -> Scan:
        state = source.table._handle.load()
        scan = source.scan(state)
        if (
            source.is_intermediate
            and scan.snapshot_id
            and carries_checkpoint(state.metadata.snapshot(scan.snapshot_id))
        ):
            self._accumulated = state.name
        if scan.snapshot_id is not None and not source.is_empty:
            self._inputs[state.name] = TableVersion(state, scan.snapshot_id)
        return scan

    def follow(self, name: str, followed: Followed) -> Polled:
        """What is new for the outputs. Their watermarks move in the commit of their rows."""
        self._require_followable(followed)
        polls: list[Polled] = []
        for to in self.outputs:
            kept, batch = self._kept_of(to), polls[0].batch if polls else None
            until = batch.snapshot_id if batch else None
            polls.append(self._poll(followed, to, kept.state, until))
            if not self.full_refresh and polls[-1].position != polls[0].position:
                raise self._out_of_step(to, f"have not consumed the same part of {polls[0].source.name}")
            kept.batches += [polls[-1].batch] if polls[-1].batch and polls[0].batch else []
        first = polls[0]
        if first.batch and followed.reads == "partitions":
            targets = [(self._kept_of(to).state, to.branch) for to in self.outputs]
            first = replace(first, batch=rollups.enough_for(targets, first.batch))
        self._unread.discard(name)
        self._followed.append((followed, first))
        if snapshot_id := first.batch.snapshot_id if first.batch else first.position:
            self._inputs[first.source.name] = TableVersion(first.source, snapshot_id)
        return first

    def own_rows(self, table: str | None, where: str | Expression | None, columns: Sequence[str] | None) -> Rows:
        to = self._output(table)
        self._require_early(
            "its own table", changes_action=not self._is_stateful and (self.full_refresh or not to.action)
        )
        kept, self._reads_own = self._kept_of(to), True
        is_hidden = self.full_refresh and to.owns_all
        if self.full_refresh and kept.state and not is_hidden:
            where = as_expression(where) & ~to.owned_rows(arrow_schema(kept.state.metadata.schema.fields))
        if not is_hidden:
            retries.require_no_restaging(to, kept.state)
            kept.own_reads.append(as_expression(where))
        if kept.state is None:
            schema = to.definition.schema or pa.schema([])
            return NoRows(pa.schema(field for field in schema if columns is None or field.name in columns))
        own = Input(to.catalog.table(to.table), where=where, columns=columns, home_branch=to.branch, is_empty=is_hidden)
        scan = own.scan(kept.state)
        if scan.snapshot_id is not None and not is_hidden:
            self._inputs[kept.state.name] = TableVersion(kept.state, scan.snapshot_id)
        return scan

    def checkpoint(self, name: str) -> Checkpoint:
        """Every output keeps it, so that one which was undone, dropped or left out is noticed."""
        self._require_early("a checkpoint", changes_action=not self._keeps_position)
        found = []
        for to in self.outputs:
            kept, partition = self._kept_of(to), to.run.partition if to.run and to.slices else None
            metadata = kept.state.metadata if kept.state else None
            found.append(read_checkpoint(to.handle.name, metadata, name, to.branch, self.full_refresh, partition))
            if found[-1] != found[0]:
                raise self._out_of_step(to, f"do not have the same value for the checkpoint {name!r}")
            kept.checkpoints.setdefault(name, found[-1])
        return found[0]

    def consume(self, checkpoint: Checkpoint) -> None:
        name = checkpoint.name if isinstance(checkpoint, Checkpoint) else None
        holders = [kept.checkpoints for kept in self._kept.values() if name in kept.checkpoints]
        if not any(held[checkpoint.name].kept_in == checkpoint.kept_in for held in holders):
            raise InvalidArgument(
                f"{checkpoint!r:.80} is not one of this step's checkpoints. Pass step.checkpoint(...).advanced_to(...)."
            )
        for held in holders:
            held[checkpoint.name] = held[checkpoint.name].advanced_to(checkpoint.value)

    def expected_schema(self) -> pa.Schema | None:
        """The types that the first output's text files are to be read as."""
        to = self.outputs[0]
        state = self._loaded[to.address] if to.address in self._loaded else to.load()
        return writing.expected_schema(to, state)

    # Writing

    def earlier_results(self) -> list[StepResult] | None:
        """What `commit` would answer without writing, for a host whose data is costly even to name."""
        if self.full_refresh:  # whether it overwrites is not known yet
            return None
        states = [retries.without_staged_checkpoints(to, to.load()) for to in self.outputs]
        self._loaded = dict(zip((to.address for to in self.outputs), states, strict=True))
        if any(map(retries.has_backlog, self.outputs, states)):
            return None
        results = retries.done_before(self.outputs, states)
        pairs = zip(self.outputs, states, results or (), strict=False)
        return [StepResult(to.table, to.branch, state, result) for to, state, result in pairs] or None

    def commit(self, given: Sequence[tuple[Output, Any]], *, after: _After = None) -> list[StepResult]:
        """One commit. For a table that exists, the data is not read at all if the run has written before.

        Outputs that are committed one by one take the place of an earlier attempt's, so that all come from one.
        """
        if len(given) == 1 and isinstance(given[0][1], Feed) and not self._is_stateful:
            return [self._drain(given[0][0], given[0][1], after)]
        return self._commit(given, after)

    def _drain(self, to: Output, feed: Feed, after: _After) -> StepResult:
        """A feed that is all the step has is read again after a lost race, and to the end of its backlog."""
        if feed._keeps_position:
            retries.without_earlier_tries(to, to.load())

        def commit_next(left: Feed) -> tuple[StepResult, Feed | None]:
            (result,) = self._commit([(to, left)], after, is_single=True)
            reading = self._readings.pop(to.address, None)
            return result, reading.rest if reading else None

        results = drain(feed, commit_next)
        return retries.with_earlier_batches(to, results) if feed._keeps_position else results[-1]

    def _commit(
        self, given: Sequence[tuple[Output, Any]], after: _After, *, is_single: bool = False
    ) -> list[StepResult]:
        if self._unread:
            raise UnsafeOperation(
                f"The input {min(self._unread)!r} is declared incremental, but was not read as an Iceberg table by "
                "this step, so it is not known what is new. Nothing was written. Load it with the Iceberg IO manager, "
                "in the step that writes the output, or drop 'incremental'."
            )
        given = [(to, self._started(data)) for to, data in given]
        given += self._left_out({to.address for to, _ in given})
        self._has_chosen = True
        if after and not self._commits_together and self._retaken is None and len(self.outputs) > 1:
            self._retaken = retries.outputs_to_retake(self.outputs, is_retry=after == "retry")
        retakes = given[0][0].address in (self._retaken or ())
        if len(given) > 1:
            _require_one_commit([to for to, _ in given])
        moves = any(kept.moves_checkpoint for kept in self._kept.values())
        if (
            self._followed
            and not (moves or self.full_refresh)
            and not any(polled.batch for _, polled in self._followed)
        ):
            return [self.unchanged(to) for to, _ in given]
        with contextlib.ExitStack() as cleanup:
            ready = [self._prepare(to, data, cleanup) for to, data in given]
            if is_single and (reading := ready[0].reading) and reading.is_empty:
                reading.committed()
                return [replace(_unchanged(ready[0].to, ready[0].state, self._inputs), notes=reading.notes())]
            return self._write(ready, retakes, is_single, cleanup)

    def _left_out(self, given: set[tuple[str, str]]) -> list[tuple[Output, Any]]:
        """An output that got no rows this time has consumed the input all the same."""
        kept = [to for to in self.outputs if to.address in self._kept.keys() - given] if self._is_stateful else []
        by_partitions = any(followed.reads == "partitions" for followed, _ in self._followed)
        return [(to if by_partitions else replace(to, action=Append()), []) for to in kept]

    def unchanged(self, to: Output) -> StepResult:
        return _unchanged(to, self._kept_of(to).state, self._inputs)

    def _prepare(self, to: Output, data: Any, cleanup: contextlib.ExitStack) -> _Ready:
        state, kept = to.load(), self._kept.get(to.address) or _Kept(None)
        is_fed, reading = isinstance(data, Feed) and data._keeps_position, None
        to = self._with_action(to, state, is_fed)
        guards.require_own_table(to, state)
        if is_fed and feeding.is_retried_overwrite(to, state):
            data = []
        elif isinstance(data, Feed):
            reading = self._readings[to.address] = feeding.opened(data, to, state, self.full_refresh, cleanup)
            to, data = feeding.with_untracked(to, reading), reading.rows
            self._inputs |= feeding.versions_read(reading)
        unread = [polled.source.name for _, polled in self._followed if polled.batch and not polled.start]
        starts = [
            *(polled.start for _, polled in self._followed),
            *(c.advance.start for c in kept.checkpoints.values()),
        ]
        if unread or (starts and not any(starts)):
            guards.require_known_origin(to, state, unread, has_position=any(starts))
        is_new = state is None
        state, data = writing.table_for(to, state, writing.as_data(to, data, cleanup), cleanup)
        if state is None or is_new:
            return _Ready(replace(to, replace_schema=False), state, data, kept, True, reading, is_fed)
        declared = writing.declared_before_write(to, state)
        to = guards.with_lost_partitions(to, state)
        return _Ready(to, declared or state, data, kept, declared is not None, reading, is_fed)

    def _write(
        self, ready: Sequence[_Ready], retakes: bool, is_single: bool, cleanup: contextlib.ExitStack
    ) -> list[StepResult]:
        present = [(each, each.state) for each in ready if each.state]
        moves = any(each.kept.moves_checkpoint for each in ready)
        if (present or moves) and (absent := [each.to.table for each in ready if not each.state]):
            raise InvalidArgument(
                f"{absent[0]} cannot be made from data without rows or types, and the step's checkpoints and other "
                "tables must not move on without it. Nothing was written.",
                Remedy("Give it typed columns, or declare its {}.", Setting("schema")),
            )
        if not present:
            return [StepResult(each.to.table, each.to.branch, None, WriteResult(None), self._inputs) for each in ready]
        writes = []
        for each, state in present:
            to = each.to
            write = PendingWrite(to.handle, state, to.chosen.mode, to.run, to.branch, to.on_rerun, to.audit)
            cleanup.callback(write.discard)
            write.work.appends, write.work.retakes = any(other.to.chosen.appends for other in ready), retakes
            write.consume(each.kept.batches)
            # Beside other rows, a feed's are skipped with them on a retry, whatever it has gained since.
            is_due = each.reading and (is_single or not write.is_done())
            position = Position.held_by(write, each.reading) if each.reading and is_due else None
            if not (each.reading and each.reading.add_to(write, each.data, to.conversion)):
                writing.add_rows(to, write, each.data, cleanup, each.reading.replaces if each.reading else None)
            elif to.is_draft:
                drafts.note_new_columns(to, write)
            if position:
                position.finish(write)
            writes.append(write)
        for each, write in zip(ready, writes, strict=True):  # only now, since a stream may read as it goes
            self._attach(each.to, write, each.is_fed)
        done = commit_pending(writes)
        for each in ready:
            if each.reading:
                each.reading.committed()
        return list(map(self._result, ready, writes, done.states, done.result))

    def _attach(self, to: Output, write: PendingWrite, is_fed: bool) -> None:
        kept, work = self._kept.get(to.address) or _Kept(None), write.work
        write.consume(kept.checkpoints.values())
        work.guards += [guards.unchanged_since(to, kept.state, where) for where in kept.own_reads]
        work.guards.append(partial(guards.require_own_table, to, warns=False))
        work.guards.append(guards.apart_from_siblings(to, write))
        work.depends_on += kept.own_reads
        if work.run:
            read = {name: str(version.snapshot_id) for name, version in self._inputs.items()}
            work.run = replace(work.run, inputs={**work.run.inputs, **read})
        if (self._is_refresh or is_fed or to.sharing.is_exclusive) and to.chosen.replaces_all:
            guards.warn_of_other_writers(to, write.base, [batch.advance.key for batch in work.consumed])
            work.clears_checkpoints = to.owns_all

    def _result(self, ready: _Ready, write: PendingWrite, state: TableState, result: WriteResult) -> StepResult:
        to = ready.to
        if not ready.is_declared:
            with contextlib.suppress(*() if to.definition.alters else (UnknownColumn,)):
                state = declare(replace(to, replace_schema=False), state)
        owned, written = (
            to.owned_rows(arrow_schema(state.metadata.schema.fields)),
            next(reversed(write.work.writes), None),
        )
        done = StepResult(state.name, to.branch, state, result, dict(self._inputs), owned, written)
        if ready.reading is None or result.skipped:
            return done
        return replace(done, figures=ready.reading.figures(), notes=ready.reading.notes())

    def _with_action(self, to: Output, state: TableState | None, is_fed: bool) -> Output:
        keeps_position, is_stateful = self._keeps_position or is_fed, self._is_stateful or is_fed
        changed = next((polled.batch for f, polled in self._followed if f.reads == "partitions"), None)
        if keeps_position and to.action is None:
            to = replace(to, action=Overwrite() if changed else Append())
        if self._reads_own and to.action is None:
            raise InvalidArgument(
                f"This step reads {to.table}, its own table, so it is not clear whether its output is the whole table "
                "or only new rows.",
                Remedy("Say which, with {} or {}.", Setting("mode", "overwrite"), Setting("mode", "append")),
            )
        if self._accumulated and to.chosen.appends and not keeps_position:
            raise InvalidArgument(
                f"The input {self._accumulated} has the rows of all earlier runs too, so appending it would double "
                "them. Overwrite, or make this input incremental as well."
            )
        if any(followed.reads == "changelog" for followed, _ in self._followed):
            guards.require_no_extract(to)
        if changed and not self.full_refresh and self._followed[0][0].source.where is not None:
            guards.require_own_share(to, state, [batch.advance.key for batch in self._kept[to.address].batches])
        if changed:
            asked = self._kept_of(self.outputs[0]).batches[0]  # as it was before `rollups` saw it
            to = guards.within_changed_partitions(to, state, asked, got_all=changed.is_full)
        if self.full_refresh and not is_stateful and not to.chosen.replaces_all:
            logger.warning(
                "A full refresh does not rebuild %s: its step keeps no progress, so it writes as usual.", to.table
            )
        if self.full_refresh and is_stateful:
            return replace(to, action=to.chosen.for_refresh(to.owns_all))
        if self._keeps_position and to.chosen.replaces and not changed:
            does = "deletes the missing rows" if isinstance(to.chosen, Merge) else "overwrites"
            logger.warning(
                "This step gets only what is new, and %s in %s, so earlier rows there are removed. To keep them, "
                "append or upsert.",
                does,
                to.table,
            )
        keeps_rows = self._is_stateful or (is_fed and not to.chosen.replaces_all)
        return replace(to, replace_schema=False) if keeps_rows else to

    def _started(self, data: Any) -> Any:
        """A generator may read a checkpoint before its first rows, and that decides how they are written."""
        if not self.is_in_users_hands or not isinstance(data, Iterator) or hasattr(data, "__arrow_c_stream__"):
            return data
        return itertools.chain(list(itertools.islice(data, 1)), data)

    # What the step has read decides what it may do

    @property
    def _keeps_position(self) -> bool:
        return bool(self._followed) or any(kept.checkpoints for kept in self._kept.values())

    @property
    def _is_stateful(self) -> bool:
        return self._keeps_position or self._reads_own

    @property
    def _is_refresh(self) -> bool:
        """A step that depends on no earlier run has nothing to rebuild, and an overwrite would only lose its rows."""
        return self.full_refresh and self._is_stateful

    def _kept_of(self, to: Output) -> _Kept:
        if len(self.outputs) > 1 and not self._commits_together:
            raise InvalidArgument(
                f"This step has {len(self.outputs)} outputs, and depends on what it wrote before. If only some were "
                "committed, its next run would lose or double rows in the others.",
                Remedy("Commit them as one, with {}.", _TOGETHER),
            )
        if to.address not in self._kept:
            state = self._loaded.pop(to.address) if to.address in self._loaded else to.load()
            self._kept[to.address] = _Kept(retries.without_earlier_tries(to, state))
        return self._kept[to.address]

    def _out_of_step(self, to: Output, problem: str) -> ConsumerGap:
        return ConsumerGap(
            f"{self.outputs[0].table} and {to.table} {problem}: one of them is new, was rolled back, or was written "
            "without the other.",
            Remedy("Rebuild them together, in a run with {}.", guards.FULL_REFRESH),
        )

    def _output(self, table: str | None) -> Output:
        found = [to for to in self.outputs if table in (None, to.table, to.run and to.run.step)]
        if len(found) != 1:
            choices = did_you_mean(table or "", [to.table for to in self.outputs])
            raise InvalidArgument(f"Name one of the tables that this step writes, as table=. {choices}")
        return found[0]

    def _require_early(self, what: str, changes_action: bool) -> None:
        if self._has_chosen and changes_action:
            raise InvalidArgument(
                f"This step reads {what} after it has returned or yielded rows. Read it before the first rows."
            )

    def _require_followable(self, followed: Followed) -> None:
        if not self.outputs:
            raise InvalidArgument(
                "An incremental input stores how far it has read in the step's Iceberg output, and this step has "
                "none. Give the step an output that the Iceberg IO manager stores."
            )
        if partitioned := [to for to in self.outputs if to.slices]:
            raise InvalidArgument(
                f"{partitioned[0].table} is written by partitioned runs, so it cannot have an incremental input. "
                "Drop either the partitions or the incremental input."
            )
        if any(other.source.table.name == followed.source.table.name for other, _ in self._followed):
            raise InvalidArgument(
                f"Two incremental inputs are the table {followed.source.table.name}, and a step keeps one position in "
                "it. Use one input, and split its rows in the step."
            )
        kinds = [followed.reads, *(other.reads for other, _ in self._followed)]
        if "partitions" in kinds and len(kinds) > 1:
            raise InvalidArgument(
                "An input that reads 'partitions' must be the step's only incremental input. Read the other tables "
                "whole."
            )

    def _poll(self, followed: Followed, to: Output, target: TableState | None, until: int | None) -> Polled:
        source, name = followed.source, followed.consumer or (to.run and to.run.step) or ""
        columns = None if source.columns is None else tuple(source.columns)
        branch = source.branch or readable_branch(source.table, source.home_branch)
        place = name, source.table._writable, to.handle
        # A branch deployment may be forgotten at any time, so it must not keep production's history from expiry.
        consumer = Consumer(
            *place, followed.reads, columns, followed.max_rows, branch, to.branch, source.where, not to.is_draft
        )
        return poll(consumer, self.full_refresh, lambda: target.metadata if target else None, until)


@dataclass(frozen=True)
class _Ready:
    to: Output
    state: TableState | None
    data: Any
    kept: _Kept
    is_declared: bool
    reading: Reading | None
    is_fed: bool  # by a feed that keeps a position


def _unchanged(to: Output, state: TableState | None, inputs: Mapping[str, TableVersion]) -> StepResult:
    head = write_base(state.metadata, to.branch) if state else None
    return StepResult(to.table, to.branch, state, result_of([], head), dict(inputs), is_idle=True)


def _require_one_commit(outputs: Sequence[Output]) -> None:
    if len({to.catalog.name for to in outputs}) > 1:
        raise InvalidArgument("One commit cannot reach tables in several catalogs. Write them in separate steps.")
    outputs[0].handle.backend.require_transactions()


def new_rows(followed: Followed, polled: Polled) -> Rows:
    """The batch or, if nothing is new, no rows in its shape."""
    nothing, source = Changes(polled.source, ()), followed.source
    read = nothing.changelog if followed.reads == "changelog" else nothing.appended
    return polled.batch or read(source.where, source.columns)
