"""A merge on one version of a table's schema: from the data to a Change, kept so that a retry redoes little."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from ...commit.change import Change
from ...commit.scratch import Scratch
from ...errors import InvalidRows, Remedy, Setting
from ...kernels.arrays import marked
from ...scan.planning import FileTask
from ...spec.binding import ALWAYS, NEVER, Bound
from ...spec.row_counts import RowCounts
from ...spec.updates import change_schema
from ...storage.state import TableState
from ..data_files import memory_budget
from ..kept_values import loosened
from ..removal import Hit, Removal, change_of, remove_rows, uses_vectors
from .deciding import Decider, Outcome
from .events import events_of
from .group import Extracts, Order
from .match import KeySet, Matcher, rows_at_stake
from .memory import RETENTION_PROPERTY
from .shape import Shape
from .source import Source, empty_extract_error
from .versions import VERSIONS

logger = logging.getLogger("iceberg_orchestrate")

_MODE_PROPERTY = "write.merge.mode"
_POSITIONS_AT_ONCE = 4_000_000


class Found(NamedTuple):
    """A file with rows to look at."""

    number: int
    task: FileTask


class MergeEditor:
    def __init__(self, state: TableState, source: Source, scratch: Scratch) -> None:
        self.shape: Shape = source.shape_in(state)
        self.outcomes: list[Outcome] = []  # of the last `assemble`
        self._workers, self._scratch, shape = source.workers, scratch, self.shape
        self._events, self._stored = (
            self._workers.exchange(kind, shape.hash_rows) for kind in (shape.events, shape.stored)
        )
        self.event_count = sum(self._workers.scatter(partial(events_of, shape), source.parts, self._events, True))
        if not self.event_count and shape.scope is not None:
            raise empty_extract_error(state.name)
        shares = self._workers.gather(partial(KeySet.of, shape, self.event_count), [self._events], scratch)
        self.keys = functools.reduce(KeySet.joined, shares)
        self.stamp = None if shape.scope is None else self.keys.stamp
        if shape.scope is not None and shape.rules.reach != shape.rules.owned:
            _check_extract_of_a_partition(shape, self.stamp)
        self._numbers = itertools.count()
        self._whole_files: dict[int, pa.Table] = {}
        self._removals: dict[int, tuple[BitMap64 | None, Removal]] = {}
        self.recall((), (), ())

    @property
    def bound(self) -> Bound:
        if self.shape.rules.afresh:
            return ALWAYS
        return rows_at_stake(self.shape, self.keys) if self.event_count else NEVER

    @property
    def knows_stamp(self) -> bool:
        """Whether this extract has been merged before."""
        return self.stamp in (self._extracts.of_table if self.shape.scope == ALWAYS else self._extracts.of_scope)

    def recall(self, points: Iterable[pa.Table], of_table: Sequence[Order], of_scope: Sequence[Order]) -> None:
        """What earlier merges remembered, for the next `assemble`."""
        self._points = self._workers.exchange(self.shape.points, self.shape.hash_points)
        self._workers.scatter(_as_it_is, points, self._points, True)
        if self.shape.scope is not None and self.stamp is None:  # an undated extract is the current state
            of_table = of_scope = ()
        self._extracts = Extracts(of_table, of_scope, self.stamp, tuple(extent.ends[1] for extent in self.keys.order))

    def examine(self, state: TableState, tasks: Sequence[FileTask]) -> list[Found | None]:
        files = [Found(next(self._numbers), task) for task in tasks]
        if self.shape.rules.afresh:
            return list(files)
        may_keep = self._workers.are_here and not uses_vectors(state.metadata, _MODE_PROPERTY)
        room = memory_budget(state.metadata) // (2 * len(tasks)) if may_keep else 0
        matcher = Matcher(state, self.shape, self.keys, room, self._whole_files)
        counts = self._workers.scatter(matcher, files, self._stored, False)
        return [found if count else None for found, count in zip(files, counts, strict=True)]

    def assemble(self, state: TableState, findings: Sequence[Found]) -> Change:
        self.outcomes = self.decided(state, findings, writes=True)
        self._report(state)
        gone: dict[int, BitMap64 | None] = {}
        for number, positions in (pair for outcome in self.outcomes for pair in outcome.gone.items()):
            gone[number] = positions | (gone.get(number) or BitMap64())
        if self.shape.rules.afresh:
            gone = dict.fromkeys(found.number for found in findings)
        removals = self._removed(state, [found for found in findings if found.number in gone], gone)
        counts = RowCounts(*map(sum, zip(*(outcome.counts for outcome in self.outcomes), strict=True)))
        counts = counts._replace(deleted=sum(removal.row_count for removal in removals) - counts.updated)
        change = change_of(removals, [file for outcome in self.outcomes for file in outcome.files], counts)
        return replace(change, summary={**change.summary, VERSIONS: "true"}) if self.shape.rules.history else change

    def decided(self, state: TableState, findings: Sequence[Found], *, writes: bool) -> list[Outcome]:
        decider = Decider(state, self.shape, self._extracts, [found.number for found in findings], writes)
        return self._workers.gather(decider, [self._events, self._stored, self._points], self._scratch)

    def _removed(self, state: TableState, files: list[Found], gone: dict[int, BitMap64 | None]) -> list[Removal]:
        """A file that loses the same rows as on the last attempt is not written again."""
        known = self._removals
        todo = [found for found in files if found.number not in known or known[found.number][0] != gone[found.number]]
        cuts = [_Cut(found.task, gone[found.number], self._whole_files.pop(found.number, None)) for found in todo]
        self._whole_files.clear()
        batches = _in_batches(cuts, _POSITIONS_AT_ONCE if self._workers.are_here else 0)
        done = self._workers.each(partial(_remove, state), batches, self._scratch)
        for found, removal in zip(todo, itertools.chain.from_iterable(done), strict=True):
            known[found.number] = gone[found.number], removal
        return [known[found.number][1] for found in files]

    def _report(self, state: TableState) -> None:
        rules = self.shape.rules
        if spared := sum(outcome.spared for outcome in self.outcomes):
            logger.warning(
                "%s row(s) of %s are not in the extract, and stay, since they are newer.", f"{spared:,}", state.name
            )
        if barred := sum(outcome.barred for outcome in self.outcomes):
            logger.warning(
                "%s row(s) are not added to %s, since a later extract lacks their keys. If that one had a wrong date, "
                "merge once with the table property %s=0, which forgets it.",
                f"{barred:,}",
                state.name,
                RETENTION_PROPERTY,
            )
        if (key := next((outcome.taken_over for outcome in self.outcomes if outcome.taken_over), None)) is None:
            return
        problem = f"The key {key} matches a row of {state.name} outside this run's rows, `{rules.owned}`"
        allow, refuse = (Setting("match_outside", choice) for choice in ("allow", "error"))
        if rules.match_outside == "error":
            remedy = Remedy("Add the partition's column to the key or, to move such rows, use {}.", allow)
            raise InvalidRows(f"{problem}. Nothing was written.", remedy)
        remedy = Remedy("Use {} if that is meant, or {} to refuse it.", allow, refuse)
        logger.warning("%s. That row is moved, and a re-run of its old partition moves it back. %s", problem, remedy)


def _check_extract_of_a_partition(shape: Shape, stamp: Order | None) -> None:
    """For a run that owns a range of its order column. Its data may be all rows as of then, or only that range's."""
    rules = shape.rules
    if rules.reaches_back and stamp is None:
        raise InvalidRows(
            f"This run has the rows with `{rules.owned}`, and they differ in {rules.order_by[0]!r}, so they are not "
            "one extract with a single time. Nothing was written.",
            Remedy(
                "If they are several extracts, run one partition at a time. If they are one, give all of them its "
                "time. If they are only the rows that changed, drop {}.",
                Setting("delete_missing"),
            ),
        )
    if not rules.reaches_back and stamp is not None:
        remedy = Remedy(
            "If the data is all rows, use {}.", Setting("delete_missing", f"{rules.order_by[0]} is not null")
        )
        logger.warning(
            "Only rows of %s with `%s` are deleted if they are missing. %s", shape.table, rules.owned, remedy
        )


def rehearse_merge(state: TableState, source: Source, *, is_empty: bool) -> int:
    """Make the checks that need no stored row, and return the number of events."""
    if not is_empty:  # a row may leave out a required value that the stored one has
        state = _with_optional_columns(state)
    editor = MergeEditor(state, source, Scratch())
    editor.decided(state, [], writes=False)
    return editor.event_count


def _with_optional_columns(state: TableState) -> TableState:
    schema = state.metadata.schema
    return state.after(change_schema(state.metadata, replace(schema, fields=loosened(schema.fields))))


class _Cut(NamedTuple):
    task: FileTask
    positions: BitMap64 | None  # None for all
    whole: pa.Table | None


def _in_batches(cuts: list[_Cut], max_positions: int) -> Iterator[list[_Cut]]:
    totals = np.cumsum([len(cut.positions or ()) for cut in cuts]) // max(max_positions, 1)
    for _, pairs in itertools.groupby(zip(totals, cuts, strict=True), key=lambda pair: pair[0]):
        yield [cut for _, cut in pairs]


def _remove(state: TableState, cuts: list[_Cut], scratch: Scratch) -> list[Removal]:
    def hit(cut: _Cut) -> Hit:
        if cut.positions is None:
            return Hit(cut.task, None)
        positions = np.frombuffer(cut.positions.to_array(), np.int64)
        if cut.whole is None:
            return Hit(cut.task, positions)
        survivors = cut.whole.remove_column(cut.whole.num_columns - 1).filter(~marked(positions, cut.whole.num_rows))
        return Hit(cut.task, positions, survivors)

    return [removal for removal in remove_rows(state, list(map(hit, cuts)), scratch, _MODE_PROPERTY) if removal]


def _as_it_is(rows: Any) -> list[pa.Table]:
    return [rows]
