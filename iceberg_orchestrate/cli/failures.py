"""Errors and warnings as one line each, in the command's own words, and the exit code for each kind."""

from __future__ import annotations

import logging
import re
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

# The library's messages give the next step in Python. These are the same steps here.
_ADVICE = {
    "catalog.list_tables(), or create it with catalog.create_table()": "`tables`, or create it with `load`",
    "catalog.list_namespaces()": "`tables`",
    "table.inspect.snapshots()": "`history`",
    "table.inspect.runs()": "`history`",
    "table.inspect.history()": "`history`",
    "rollback()": "`rollback`",
    "its properties to load_catalog()": "its properties with --property",
    "opened with load_catalog()": "opened by its name",
    "evolve_schema=True": "--evolve-schema",
    "replace=True": "--replace",
    "timezone='UTC'": "--timezone UTC",
    "on_rerun='append'": "--on-rerun append",
    "on=['id']": "--on id",
    "columns=[...]": "--columns",
    "sort_by=[...]": "--sort-by",
    "strategy='sort' or 'zorder'": "--strategy sort or zorder",
    "format_version=3": "--format-version 3",
    "snapshot_id, as_of and ref": "--snapshot-id, --as-of and --ref",
    "its own step= or key=, or put both in one table.transaction()": "its own --step",
    "or, if nothing is writing to the table, pass allow_recent=True": "for orphans, with --orphans-older-than",
    "format or encoding": "--format or --encoding",
    "or quote to ''": "or --quote to ''",
}
_QUOTED = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_READ_OPTION = (
    r"(?<=[Ss]et )(?:format|encoding|delimiter|escape|sheet|decimal|timezone)\b(?! or encoding)"
    r"|(?<![\w/.-])(?:header_line|footer_rows|date_order|date_format|null_values|text_columns|folder_columns)\b(?![/-]|\.\w)"
)
_REWORDED = "|".join([*map(re.escape, _ADVICE), f"(?P<quoted>{_QUOTED})", f"(?P<option>{_READ_OPTION})"])


def in_our_words(message: str) -> str:
    """What is in quotes is the user's own text, and stays as it is."""

    def reword(match: re.Match[str]) -> str:
        return "--" + match[0].replace("_", "-") if match["option"] else match["quoted"] or _ADVICE[match[0]]

    return re.sub(_REWORDED, reword, message)


def explain(error: BaseException, session: Session) -> str:
    if isinstance(error, click.UsageError):
        command = error.ctx.command_path if error.ctx else "iceberg-orchestrate"
        text = f"{error.format_message().rstrip('.')}. See `{command} --help`.".replace("?. ", "? ")
    elif isinstance(error, errors.IcebergError):
        text = in_our_words(str(error))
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
        note(f"Warning: {self._session.without_secrets(in_our_words(record.getMessage()))}")


@contextmanager
def warnings_shown(session: Session) -> Iterator[None]:
    logger, handler = logging.getLogger("iceberg_orchestrate"), _Warnings(session)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
