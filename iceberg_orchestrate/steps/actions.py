"""What an output does with its rows. Each action says which rows it replaces, so that no code tests a name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from ..errors import InvalidArgument, Remedy, Setting, require_choice
from ..run import MODES
from ..spec.expressions import FALSE, TRUE, Expression
from ..write.merge.rules import Rules
from ..write.new_rows import Conversion, NewRows, confine
from ..write.pending import PendingWrite
from ..write.sources import RemoteRows
from ..write.steps import partitions_written

UPSERT, MERGE = "upsert", "merge"


class Action(ABC):
    """`owned` is the filter for the rows that the run owns. Every action refuses data outside it."""

    appends: ClassVar[bool] = False  # repeating it would double rows

    @property
    @abstractmethod
    def mode(self) -> str:
        """A stored format: the snapshot's orchestrate.write-mode."""

    @property
    def replaces(self) -> bool:
        """Whether rows go that the data says nothing about."""
        return False

    @property
    def replaces_all(self) -> bool:
        """Whether every row goes that the run owns."""
        return False

    def for_refresh(self, owns_all: bool) -> Action:
        """In a full refresh the data is everything, so nothing of the old rows may stay."""
        return Overwrite()

    @abstractmethod
    def add(self, write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> None: ...


@dataclass(frozen=True)
class Append(Action):
    mode, appends = "append", True

    instead_of: Expression | None = field(default=None, compare=False)  # the rows of files that are loaded anew

    def add(self, write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> None:
        write.append(_confined(write, data, owned, conversion), conversion, self.instead_of)


@dataclass(frozen=True)
class Overwrite(Action):
    mode, replaces, replaces_all = "overwrite", True, True

    def add(self, write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> None:
        write.overwrite(data, owned, conversion)


@dataclass(frozen=True, eq=False)
class ReplacePartitions(Action):
    """The partitions that the data has rows in, and `also`; but only as far as the run owns them."""

    mode, replaces = "overwrite_partitions", True

    also: Expression = FALSE

    def add(self, write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> None:
        only_written = owned is TRUE and (self.also is TRUE or self.also is FALSE)

        def replaced(rows: NewRows) -> Expression:
            written = partitions_written(rows)
            return written if only_written else owned if self.also is TRUE else owned & (written | self.also)

        write.work.files_tell_filter = only_written
        write.replace_rows(_confined(write, data, owned, conversion), replaced, conversion)


@dataclass(frozen=True)
class Merge(Action):
    """An upsert is a merge that asks for nothing more. It has its own name only as a stored mode."""

    rules: Rules = field(default_factory=lambda: Rules(match_outside="warn"))
    name: str = UPSERT
    clears_first: bool = False

    @property
    def mode(self) -> str:
        return Overwrite.mode if self.rules.afresh else self.name

    @property
    def replaces_all(self) -> bool:
        return self.rules.afresh

    @property
    def replaces(self) -> bool:
        return self.rules.afresh or self.rules.delete_missing is not None

    def for_refresh(self, owns_all: bool) -> Action:
        """One that only updates has put no row in the table. One that owns a part has to meet the others' keys."""
        if not self.rules.insert:
            return self
        return replace(self, rules=replace(self.rules, afresh=True)) if owns_all else replace(self, clears_first=True)

    def add(self, write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> None:
        if self.clears_first:
            write.delete(owned)
        write.merge(data, lambda: replace(self.rules, owned=owned), conversion)


def action_named(mode: str | None, rules: Rules | None = None) -> Action | None:
    """`rules` are a merge's, if any were given. They imply that mode. None leaves the choice to the step."""
    if mode is not None:
        require_choice("write mode", mode, MODES)
    if rules is None:
        plain = (Append(), Overwrite(), ReplacePartitions(), Merge(), Merge(name=MERGE))
        return next((action for action in plain if action.mode == mode), None)
    implied = UPSERT if rules.is_upsert else MERGE
    if mode not in (None, UPSERT, MERGE):
        raise InvalidArgument(
            f"Key columns and the other options of a merge do not apply to the mode {mode!r}.",
            Remedy("Use {}, or drop {}.", Setting("mode", implied), Setting("on")),
        )
    return Merge(rules, mode or implied)


def _confined(write: PendingWrite, data: Any, owned: Expression, conversion: Conversion) -> Any:
    if isinstance(data, RemoteRows):
        data.within = owned
    elif owned is not TRUE:
        return confine(data, owned, write.preview.metadata.schema, conversion.timezone)
    return data
