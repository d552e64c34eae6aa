"""What an output does with its rows. Each action says which rows it replaces, so that no code tests a name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..errors import InvalidArgument, Remedy, Setting, require_choice
from ..run import MATCH_OUTSIDE, MODES
from ..spec.expressions import FALSE, TRUE, Expression
from ..write.new_rows import Conversion, NewRows, confine
from ..write.pending import PendingWrite
from ..write.sources import RemoteRows
from ..write.steps import partitions_written
from ..write.upsert import Ownership


class Action(ABC):
    """`owned` is the filter for the rows that the run owns. Every action refuses data outside it."""

    mode: ClassVar[str]  # a stored format: the snapshot's orchestrate.write-mode
    appends: ClassVar[bool] = False  # repeating it would double rows
    replaces: ClassVar[bool] = False  # rows go that the data says nothing about
    replaces_all: ClassVar[bool] = False  # every row that the run owns
    holds_data: ClassVar[bool] = False  # in this process's memory

    @property
    def keys(self) -> Sequence[str] | None:
        """The columns that no two rows may share. An empty list stands for the table's own key."""
        return None

    def for_refresh(self, owns_all: bool) -> Action:
        """In a full refresh the data is everything, so nothing of the old rows may stay."""
        return Overwrite(self.keys)

    @abstractmethod
    def add(self, write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> None: ...


@dataclass(frozen=True)
class Append(Action):
    mode, appends = "append", True

    def add(self, write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> None:
        write.append(_confined(write, data, owned, conversion), conversion)


@dataclass(frozen=True)
class Overwrite(Action):
    mode, replaces, replaces_all = "overwrite", True, True

    unique_in: Sequence[str] | None = None

    @property
    def keys(self) -> Sequence[str] | None:
        return self.unique_in

    def add(self, write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> None:
        write.overwrite(data, owned, conversion, self.keys)


@dataclass(frozen=True, eq=False)
class ReplacePartitions(Action):
    """The partitions that the data has rows in, and `also`; but only as far as the run owns them."""

    mode, replaces = "overwrite_partitions", True

    also: Expression = FALSE

    def add(self, write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> None:
        def replaced(rows: NewRows) -> Expression:
            written = partitions_written(rows)
            return written if owned is TRUE else owned if self.also is TRUE else owned & (written | self.also)

        write.work.files_tell_filter = owned is TRUE
        write.replace_rows(_confined(write, data, owned, conversion), replaced, conversion)


@dataclass(frozen=True)
class Upsert(Action):
    mode, holds_data = "upsert", True

    on: Sequence[str] = ()
    update: bool = True
    insert: bool = True
    match_outside: str = "warn"  # when a key matches a row that the run does not own
    clears_first: bool = False

    def __post_init__(self) -> None:
        require_choice("value for match_outside", self.match_outside, MATCH_OUTSIDE)
        if not self.update and not self.insert:
            raise InvalidArgument("An upsert that neither updates nor inserts can do nothing. Allow one of them.")

    @property
    def keys(self) -> Sequence[str]:
        return self.on

    def for_refresh(self, owns_all: bool) -> Action:
        """One that only updates has put no row in the table. One that owns a part has to meet the others' keys."""
        if not self.insert:
            return self
        return super().for_refresh(owns_all) if owns_all else replace(self, clears_first=True)

    def add(self, write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> None:
        if self.clears_first:
            write.delete(owned)
        is_free = owned is TRUE or self.match_outside == "allow"
        ownership = None if is_free else Ownership(owned, refuses=self.match_outside == "error")
        if owned is not TRUE:
            data = confine(data, owned, write.preview.metadata.schema, conversion.timezone, for_upsert=True)
        write.upsert(data, self.on, self.update, self.insert, conversion, ownership)


def action_named(mode: str | None, upsert: Upsert | None = None) -> Action | None:
    """`upsert` has the options for one, if any were given. They imply that mode. None leaves the choice to the step."""
    if mode is None:
        return upsert
    require_choice("write mode", mode, MODES)
    if upsert and mode != Upsert.mode:
        raise InvalidArgument(
            f"Key columns mean nothing to the mode {mode!r}.",
            Remedy("Use {}, or drop {}.", Setting("mode", Upsert.mode), Setting("on")),
        )
    return next(
        action for action in (upsert or Upsert(), Append(), Overwrite(), ReplacePartitions()) if action.mode == mode
    )


def _confined(write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> Any:
    if isinstance(data, RemoteRows):
        data.within = owned
    elif owned is not TRUE:
        return confine(data, owned, write.preview.metadata.schema, conversion.timezone, for_upsert=False)
    return data
