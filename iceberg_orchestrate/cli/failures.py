"""Errors and warnings as one line each, in the command's own words, and the exit code for each kind."""

from __future__ import annotations

import copy
import logging
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, TypeVar

import click

from .. import errors
from .options import Session
from .terminal import Declined, discard_stdout, note, progress_bar

if TYPE_CHECKING:
    from ..api.table import Table

T = TypeVar("T")


class Exit(IntEnum):
    """Scripts depend on these numbers. docs/cli.md lists them."""

    FAILED = 1
    USAGE = 2
    NOT_FOUND = 3
    BAD_DATA = 4
    TRY_AGAIN = 5
    OUTCOME_UNKNOWN = 6
    REFUSED = 7
    UNHEALTHY = 8
    NO_EVENT = 9
    INTERRUPTED = 130


# The first match decides.
_EXITS: dict[Exit, tuple[type[BaseException], ...]] = {
    Exit.FAILED: (errors.MissingFile,),
    Exit.USAGE: (click.UsageError, errors.InvalidArgument, errors.ConfigurationError),
    Exit.NOT_FOUND: (errors.NoSuchTable, errors.NoSuchNamespace, errors.NoSuchSnapshot, errors.NoMatchingFiles),
    Exit.BAD_DATA: (errors.UnreadableFile, errors.SchemaMismatch, errors.InvalidRows),
    Exit.TRY_AGAIN: (errors.CommitConflict, errors.CatalogError, errors.StorageError),
    Exit.OUTCOME_UNKNOWN: (errors.CommitUnknown,),
    Exit.REFUSED: (Declined, errors.UnsafeOperation, errors.AlreadyExists, errors.AlreadyWritten),
    Exit.INTERRUPTED: (KeyboardInterrupt, click.Abort),
}

# The settings whose spelling does not follow from their name.
_SPELLINGS = {
    "load_catalog()": "--property",
    "catalog.create_table()": "`create` or `load`",
    "catalog.drop_table()": "`drop`",
    "catalog.list_namespaces()": "`tables`",
    "catalog.list_tables()": "`tables`",
    "catalog.rename_table()": "`rename`",
    "table.delete()": "`delete`",
    "table.drop_branch()": "`drop --branch`",
    "table.drop_tag()": "`tag --delete`",
    "table.inspect.history()": "`history`",
    "table.inspect.runs()": "`history`",
    "table.inspect.snapshots()": "`history`",
    "table.make_optional()": "`alter --make-optional`",
    "table.release_lease()": "`consumers --release`",
    "repartition": "--alter-table",
    "table.rollback()": "`rollback`",
    "table.set_partitioning()": "`alter --partition-by`",
    "table.set_sort_order()": "`alter --sort-by`",
    "table.undo()": "`undo`",
    "table.update()": "`update`",
    "table.upgrade_format()": "`alter --format-version`",
    "table.upgrade_format(3)": "`alter --format-version 3`",
    "table.widen_column()": "`alter --widen-column`",
    "older_than": "--orphans-older-than",  # only orphan removal names it
    "storage_options": "--storage-option",
}
_WITHOUT_FLAG = ("allow_recent", "full_refresh")


def spelled(setting: errors.Setting) -> str:
    """A setting as it is typed here: an argument as a flag with its value, and a call as a command."""
    name, value = setting.name, setting.value
    if name not in _SPELLINGS and (name.endswith(")") or name in _WITHOUT_FLAG):
        return f"{setting} in Python"
    flag = _SPELLINGS.get(name) or "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return f"no {flag}" if value is False else flag
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    is_filter = "'" in text and re.fullmatch(r"[\w '=<>]+", text)  # which reads better in double quotes
    return f'{flag} "{text}"' if is_filter else f"{flag} {shlex.quote(text)}"


def explain(error: BaseException, session: Session) -> str:
    if isinstance(error, click.UsageError):
        command = error.ctx.command_path if error.ctx else "iceberg-orchestrate"
        text = f"{error.format_message().rstrip('.')}. See `{command} --help`.".replace("?. ", "? ")
    elif isinstance(error, errors.IcebergError):
        text = error.worded(spelled)
    elif isinstance(error, KeyboardInterrupt | click.Abort):
        text = "Interrupted."
    elif isinstance(error, OSError):
        text = str(error)
    else:
        text = f"Unexpected {type(error).__name__}: {error}. Run it again with --debug for the traceback."
    return re.sub(r"\s*\n\s*", " ", session.without_secrets(text))


@contextmanager
def reported(session: Session) -> Iterator[None]:
    try:
        yield
    except click.exceptions.Exit:
        raise
    except BrokenPipeError:  # as in `scan | head`: the reader has all that it wants
        discard_stdout()
        raise click.exceptions.Exit(0) from None
    except (Exception, KeyboardInterrupt) as error:
        if session.debug:
            import traceback

            for line in session.without_secrets(traceback.format_exc()).splitlines():
                note(line)
        note(f"Error: {explain(error, session)}")
        code = next((code for code, kinds in _EXITS.items() if isinstance(error, kinds)), Exit.FAILED)
        raise click.exceptions.Exit(code) from None


def for_each(session: Session, tables: list[Table], work: Callable[[Table], T]) -> tuple[list[T], dict[str, str]]:
    """The results, and the cause for each table that failed. Among several, one failure does not stop the rest."""
    results, failures = [], {}
    with progress_bar(len(tables) > 1) as progress:
        for done, table in enumerate(tables):
            progress("reading tables", done, len(tables))
            try:
                results.append(work(table))
            except errors.IcebergError as error:
                if len(tables) == 1:
                    raise
                failures[table.name] = explain(error, session)
    return results, failures


def exit_if_failed(failures: dict[str, str]) -> None:
    for name, cause in failures.items():
        note(f"Error: {name}: {cause}")
    if failures:
        raise click.exceptions.Exit(Exit.FAILED)


class _Warnings(logging.Handler):
    def __init__(self, session: Session) -> None:
        super().__init__(logging.WARNING)
        self._session = session

    def emit(self, record: logging.LogRecord) -> None:
        worded = copy.copy(record)  # other handlers get the same record
        if isinstance(record.args, tuple):
            kinds = errors.Remedy | errors.IcebergError
            worded.args = tuple(part.worded(spelled) if isinstance(part, kinds) else part for part in record.args)
        note(f"Warning: {self._session.without_secrets(worded.getMessage())}")


@contextmanager
def warnings_shown(session: Session) -> Iterator[None]:
    logger, handler = logging.getLogger("iceberg_orchestrate"), _Warnings(session)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
