"""A table in plain Python. A branch is a list of writes, and its rows are what they give when run in order."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from iceberg_orchestrate import Run

MAIN = "main"
FEEDS = ("merge", "merge deletes", "merge late")  # ordered merges: of any events, or of one kind


class Rows(list):
    """With what merges remember: for each key, the order of its newest delete."""

    def __init__(self, rows=(), deleted=()):
        super().__init__(rows)
        self.deleted = dict(deleted)

    def __eq__(self, other):
        return (list(self), self.deleted) == (list(other), other.deleted)


@dataclass(frozen=True, eq=False)
class Step:
    mode: str
    new: list  # each row has a serial number in `v`, so that a doubled or revived row cannot pass for another
    passes: Callable = None  # the rows that an overwrite, a delete or an extract removes, or an update changes
    values: dict = None  # what an update sets
    forgets: bool = False  # it replaces the whole table

    def __call__(self, old):
        if self.mode in FEEDS:
            return functools.reduce(_after_event, _newest_events(self.new), old)
        return Rows(self._rows(old), {} if self.forgets else old.deleted)

    def _rows(self, old):
        if self.mode == "update":
            return [row | self.values if self.passes(row) else row for row in old]
        if self.mode not in ("upsert", "extract"):
            return [row for row in old if self.mode == "append" or not self.passes(row)] + self.new
        by_key = {row["k"]: row for row in self.new}
        inserted = [{"g": None} | row for key, row in by_key.items() if all(other["k"] != key for other in old)]
        kept = [row for row in old if self.mode == "upsert" or row["k"] in by_key or not self.passes(row)]
        return [row | by_key.get(row["k"], {}) for row in kept] + inserted


def _newest_events(events):
    return {event["k"]: event for event in sorted(events, key=lambda event: event["v"])}.values()


def _after_event(old, event):
    """`v` is the order too. A late event has a negative one."""
    row = {name: value for name, value in event.items() if name != "op"}
    own = [other["v"] for other in old if other["k"] == row["k"]]
    if row["v"] < max([*own, old.deleted.get(row["k"], row["v"])]):
        return old
    if event["op"] == "d":
        return Rows((other for other in old if other["k"] != row["k"]), old.deleted | {row["k"]: row["v"]})
    return Rows([other | row if other["k"] == row["k"] else other for other in old] + [row] * (not own), old.deleted)


@dataclass(eq=False)
class Write:
    """The same object on every branch that it reaches."""

    steps: list
    run: Run | None
    on_rerun: str = "skip"
    replaced: list = field(default_factory=list)  # the earlier tries that it took the place of
    checkpoint: int | None = None  # the value that it moves the table's checkpoint to
    is_awaited: bool = False  # it only holds the place of a write that has to be staged again

    @property
    def key(self):
        return self.run and self.run.write_key

    @property
    def appends(self):
        return any(step.mode == "append" for step in self.steps)

    @property
    def serials(self):
        return {row["v"] for step in self.steps for row in step.new}

    @property
    def generations(self):
        own = {self.run.generation} if self.run and not self.is_awaited else set()
        return own.union(*(write.generations for write in self.replaced))

    def __call__(self, old):
        return functools.reduce(lambda rows, step: step(rows), self.steps, old)

    def is_retry_of(self, writes):
        return any(self.key and other.key == self.key and self.run.generation in other.generations for other in writes)

    def is_skipped_after(self, writes):
        has_key = any(other.generations and other.key == self.key for other in writes)
        return self.is_retry_of(writes) or (has_key and self.appends and self.on_rerun == "skip")


def rows_after(writes):
    return functools.reduce(lambda rows, write: write(rows), writes, Rows())


def checkpoint_after(writes):
    return next((write.checkpoint for write in reversed(writes) if write.checkpoint is not None), None)


def serials(rows):
    return Counter(row["v"] for row in rows)


def to_publish(source, target, undone):
    """The source's writes that would run on the target now."""
    return [w for w in source if w not in (*target, *undone) and (w.is_awaited or not w.is_skipped_after(target))]


def superseded(writes):
    """Those that a later try of the same key has run over."""
    return [
        write
        for index, write in enumerate(writes)
        if write.key and not write.appends and any(later.key == write.key for later in writes[index + 1 :])
    ]
