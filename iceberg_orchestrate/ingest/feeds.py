"""Feeds: data that carries its own checkpoint. A write opens one, takes its rows, and commits the checkpoint too."""

from __future__ import annotations

import enum
import itertools
import logging
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import pyarrow as pa

from ..catalog.base import Handle
from ..commit.checkpoints import Advance
from ..consume.checkpoint import Checkpoint, read_checkpoint
from ..errors import CommitConflict, ConsumerGap, InvalidArgument, Remedy, Setting
from ..run import Run
from ..spec.expressions import Expression
from ..storage.state import TableState
from ..write.merge.rules import Rules
from ..write.new_rows import Conversion
from ..write.pending import PendingWrite
from ..write.unit_of_work import PositionMoved

logger = logging.getLogger("iceberg_orchestrate")

LOAD_ANEW = Remedy(
    "Reload the whole table: with an overwrite or, in an asset or a task, {}.", Setting("full_refresh", True)
)

_Outcome = TypeVar("_Outcome")
_MAX_CONFLICTS = 30  # in a row. Each means that another loader has made progress


class Taken(enum.Enum):
    """What a write takes its data for."""

    ADDED = "rows to add"
    CHANGES = "changes by key"
    EXTRACT = "all the keys that are to stay"  # a merge that deletes what is missing
    WHOLE = "all the rows of what it replaces"  # an overwrite or a full refresh, so the feed starts from nothing

    @classmethod
    def by_merge(cls, rules: Rules) -> Taken:
        return cls.WHOLE if rules.afresh else cls.CHANGES if rules.delete_missing is None else cls.EXTRACT


@dataclass(frozen=True)
class Destination:
    """The write that a feed is opened for."""

    handle: Handle
    state: TableState | None  # None until the write has made the table
    branch: str
    taken: Taken
    schema: pa.Schema | None  # the types that the rows are bound for, as far as they are known
    run: Run | None = None
    owns_all: bool = True  # or else it is limited by a filter or a partition, and the table's other rows stay
    is_partitioned: bool = False  # a run of one partition or time window
    timezone: str | None = None  # that the write gives to times without one
    rules: Rules | None = None  # of a merge
    by_partitions: bool = False  # it replaces the partitions that the data has rows in, and no others

    def checkpoint(self, kind: str, name: str, *, restarts: bool) -> Checkpoint:
        """`kind` keeps it apart from users' checkpoints. One that restarts has no value."""
        metadata = self.state.metadata if self.state else None
        try:
            return read_checkpoint(self.handle.name, metadata, name, self.branch, restarts, kind=kind)
        except ConsumerGap:
            raise ConsumerGap(
                f"It is not known what {self.handle.name} has loaded: its branch {self.branch!r} was made at, or "
                "rolled back to, a snapshot whose history is expired. Nothing was written.",
                LOAD_ANEW,
            ) from None


class Feed(ABC):
    """A frozen description of a source. It does nothing until a write opens it."""

    _to_keep_rows: ClassVar[str] = ""  # how to start on a table that has some of the rows, as a sentence

    @property
    def _keeps_position(self) -> bool:
        """Or else it is plain data, which only needs to know the write that it is for."""
        return True

    @abstractmethod
    def _open(self, into: Destination) -> Reading:
        """Writes nothing that could count as loaded, since a dry run opens it too."""


class Reading(ABC):
    """What is new for one commit. Unless it `is_empty`, its checkpoint moves."""

    rows: Any  # as any write takes them. If there are none, they may still show the types
    start: Checkpoint | None = None  # as it was read. None for a feed that keeps no position
    is_empty: bool = False  # nothing is new, so there is nothing to commit. Never for `Taken.WHOLE`
    knows_table: bool = False  # though it has no position yet, it was told which rows the table has
    has_new_source: bool = False  # though it has a position, that says nothing about some of these rows
    replaces: Expression | None = None  # rows of the table that an append takes the place of
    untracked: tuple[str, ...] = ()  # columns that it adds itself, and that open no version of a history
    rest: Feed | None = None  # the backlog that is left for further commits

    @abstractmethod
    def finish(self, state: TableState) -> Any:
        """The checkpoint's new value. Called once all rows are read, and before the commit to the table `state`."""

    def add_to(self, write: PendingWrite, rows: Any, conversion: Conversion) -> bool:
        """True if the reading has decided itself how its rows are written, and has added them."""
        return False

    def inputs(self) -> Mapping[str, str]:
        """The snapshot that it has read of each table."""
        return {}

    def tables(self) -> Sequence[TableState]:
        """Those that `inputs` names, for the host to describe."""
        return ()

    def notes(self) -> Mapping[str, str]:
        """Text for the host to show."""
        return {}

    def committed(self) -> None:  # noqa: B027
        """Called after the commit, and also if nothing was new. It must not raise."""

    def figures(self) -> Mapping[str, int]:
        """Counts for the host to show, which add up over commits."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Always called."""


class SourceMoved(CommitConflict):
    """The source changed while it was read. `feed` is what to read instead."""

    def __init__(self, cause: str, feed: Feed | None = None) -> None:
        super().__init__(cause)
        self.feed = feed


@dataclass
class Position:
    """A reading's checkpoint as a write holds it. It moves from the start, so the write key does not skip the rows."""

    reading: Reading
    kept_in: tuple[str, str]
    advance: Advance

    @classmethod
    def held_by(cls, write: PendingWrite, reading: Reading) -> Position | None:
        if reading.start is None or reading.is_empty:
            return None
        if any(other.advance.key == reading.start.advance.key for other in write.work.consumed):
            raise InvalidArgument(
                f"This write has two loads that both use the {reading.start.advance.label}. Make them one load, or "
                "give each a name of its own."
            )
        position = cls(reading, reading.start.kept_in, replace(reading.start.advance, end={"unread": True}))
        write.consume([position])
        return position

    def finish(self, write: PendingWrite) -> None:
        assert self.reading.start
        if write.work.found_done is None:  # or else the rows were not read
            advance = self.reading.start.advanced_to(self.reading.finish(write.preview)).advance
            self.advance = replace(advance, inputs=self.reading.inputs())

    def acknowledge(self) -> None:
        """See `Reading.committed`."""


def drain(feed: Feed, commit_next: Callable[[Feed], tuple[_Outcome, Feed | None]]) -> list[_Outcome]:
    """Commit after commit, until no backlog is left. After losing a race, it reads what the winner has left."""
    outcomes: list[_Outcome] = []
    left: Feed | None = feed
    conflicts = itertools.count(1)
    while left is not None:
        try:
            outcome, left = commit_next(left)
        except (PositionMoved, SourceMoved) as error:
            if (count := next(conflicts)) > _MAX_CONFLICTS:
                raise
            left = getattr(error, "feed", None) or left
            time.sleep(random.uniform(0, 0.05 * count))
        except Exception:
            if outcomes:
                logger.warning(
                    "The first %d commit(s) of this load succeeded, and their rows stay in the table.", len(outcomes)
                )
            raise
        else:
            outcomes.append(outcome)
            conflicts = itertools.count(1)
    return outcomes
