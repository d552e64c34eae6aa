"""Every error that the library raises. A message names the cause, then the next step."""

from __future__ import annotations

import difflib
import importlib
import signal
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Setting:
    """An argument or a call that an error's next step names.

    Attributes:
        name: The argument's Python name, such as "evolve_schema"; or a call, such as "table.undo()".
        value: The value to give the argument. None if the next step leaves that to you.
    """

    name: str
    value: object = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value!r}"


Spelling = Callable[[Setting], str]  # how a host's users write a setting


class Remedy:
    """An error's next step as data, so that Dagster, Airflow and the command line can each name their own setting.

    Args:
        template: The sentence, with a `{}` for each part. It is always the library's own text.
        *parts: The settings that it names, and any text from the user, which is never reworded.
    """

    def __init__(self, template: str, *parts: Setting | str) -> None:
        self.template, self.parts = template, parts

    @property
    def settings(self) -> tuple[Setting, ...]:
        """The arguments and calls that it names."""
        return tuple(part for part in self.parts if isinstance(part, Setting))

    def worded(self, spell: Spelling) -> str:
        """The sentence, with each setting spelt your way.

        Args:
            spell: A function that turns a `Setting` into text.
        """
        return self.template.format(*(spell(part) if isinstance(part, Setting) else part for part in self.parts))

    def __str__(self) -> str:
        return self.worded(str)


class IcebergError(Exception):
    """The base class of every error that this library raises. A message names the cause, then the next step.

    Attributes:
        cause: The message without the remedy.
        remedy: The next step as a `Remedy`, if it names an argument or a call. Otherwise None.
    """

    def __init__(self, cause: str = "", remedy: Remedy | None = None) -> None:
        super().__init__(f"{cause} {remedy}" if remedy else cause)
        self.cause, self.remedy = cause, remedy

    def worded(self, spell: Spelling) -> str:
        """The message, with each setting of the remedy spelt your way.

        Args:
            spell: A function that turns a `Setting` into text.
        """
        return f"{self.cause} {self.remedy.worded(spell)}" if self.remedy else str(self)


class ConfigurationError(IcebergError):
    """A catalog, storage or table property is missing or wrong."""


class MissingExtra(ConfigurationError, ImportError):
    """A feature needs a package that is not installed. The message has the `pip install` command."""


class InvalidArgument(IcebergError, ValueError):
    """An argument has a value that cannot work."""


class UnsupportedFeature(IcebergError):
    """The table or the request uses a feature that this library or the catalog lacks. Nothing was written."""


class NoSuchNamespace(IcebergError):
    """The catalog has no such namespace."""


class NoSuchTable(IcebergError):
    """The catalog has no such table."""


class NoSuchSnapshot(IcebergError):
    """The table has no such snapshot, branch or tag."""


class AlreadyExists(IcebergError):
    """A table, namespace, branch or tag of that name already exists."""


class NamespaceNotEmpty(IcebergError):
    """The namespace still holds tables or namespaces, so it cannot be dropped."""


class InvalidFilter(InvalidArgument):
    """A filter does not parse, passes a limit, or compares a column with a value of another type."""


class UnknownColumn(InvalidArgument):
    """A column name is not in the table's schema."""


class SchemaMismatch(IcebergError):
    """Data does not fit the table's schema, or a schema change is not allowed."""


class InvalidRows(IcebergError):
    """Rows break a rule of the write: they lie outside its filter, or have a null or repeated key."""


class UnreadableFile(IcebergError):
    """An input file is malformed, or can be read in more than one way."""


class NoMatchingFiles(UnreadableFile):
    """A path or glob matches no input file."""


class QueryFailed(IcebergError):
    """A source database could not be reached, or failed the query. Nothing was written."""


class StorageError(IcebergError):
    """A file could not be read, written, listed or deleted."""


class MissingFile(StorageError):
    """A file that the table's metadata names is not in storage, as when a snapshot is expired while it is read."""


class CorruptFile(IcebergError):
    """A metadata, manifest, data or delete file of the table cannot be decoded."""


class CatalogError(IcebergError):
    """The catalog could not be reached, or refused the request. Nothing was changed."""


class CommitConflict(IcebergError):
    """Another writer's commit conflicts with this one, which did not happen. Read the table again, and retry."""


class CommitUnknown(IcebergError):
    """The commit may or may not have happened. No file was deleted. A retry with the same `Run` is safe."""


class HistoryExpired(IcebergError):
    """Snapshots that are needed have been expired, such as those that would show whether a retry has to write."""


class AlreadyWritten(IcebergError):
    """This `Run` has already written to the table, and may not be skipped or repeated; or a file was already added."""


class AuditFailed(IcebergError):
    """An audit check refused the staged rows. The branch that was to be written is untouched.

    Attributes:
        branch: The staging branch that holds the refused rows, for you to look at. Empty if none was kept.
        snapshot_id: The staged snapshot, or None.
    """

    def __init__(
        self, message: str, branch: str = "", snapshot_id: int | None = None, remedy: Remedy | None = None
    ) -> None:
        super().__init__(message, remedy)
        self.branch = branch
        self.snapshot_id = snapshot_id


class UnsafeOperation(IcebergError):
    """The operation was refused, since it could lose or double rows, or delete files that are in use."""


class NotAppendOnly(IcebergError):
    """Only appended rows were asked for, but a snapshot in the range also deletes or overwrites rows."""


class ConsumerGap(HistoryExpired):
    """A consumer cannot tell what is new, since history was rolled back or expired. A full refresh recovers."""


def pass_on_if_interrupt(error: BaseException | None) -> None:
    """Call it where any Exception is caught. A task's time-out may be a plain one, and is no failure of that code."""
    for raised in (error.__cause__, error) if error else ():  # SQLAlchemy wraps it
        frames = {frame.f_code for frame, _ in traceback.walk_tb(raised.__traceback__)} if raised else set()
        handlers = map(signal.getsignal, signal.valid_signals()) if frames else ()
        if raised and any(getattr(getattr(each, "func", each), "__code__", None) in frames for each in handlers):
            raise raised


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists the choices."""
    options = list(choices)
    folded = {option.casefold(): option for option in options}
    if close := difflib.get_close_matches(name.casefold(), folded, n=1):
        return f"Did you mean {folded[close[0]]!r}?"
    if not options:
        return "There are none to choose from."
    more = f" and {len(options) - 20} more" if len(options) > 20 else ""
    return f"Use one of: {', '.join(map(repr, options[:20]))}{more}."


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    options = list(choices)
    if value not in options:
        raise InvalidArgument(f"{value!r} is not a valid {what}. {did_you_mean(str(value), options)}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs the package {error.name or module!r}, which is not installed. "
            f"Install iceberg-orchestrate with its '{extra}' extra: pip install 'iceberg-orchestrate[{extra}]'."
        ) from error
