"""Talking to a person. Results go to standard output; notes, questions and progress go to standard error."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import click

from ..engines.escapes import printable as printable
from ..errors import IcebergError


class Declined(IcebergError):
    """A confirmation was refused, or could not be asked for."""


def note(text: str = "") -> None:
    with suppress(BrokenPipeError):  # nobody is listening, which must not stop the work
        print(printable(text), file=sys.stderr, flush=True)


def discard_stdout() -> None:
    """After a closed pipe, so that Python's last flush does not complain of it."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not can_ask():
        raise Declined(f"{question} There is no terminal to ask on. Pass --yes to go ahead, or --dry-run to look.")
    if not click.confirm(printable(question), err=True):
        raise Declined("Nothing was changed.")


@contextmanager
def progress_bar(wanted: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of the stage, the amount done and the total (0 if unknown). Only a terminal shows the bar."""
    if not wanted or not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[count]}"),
        progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        tasks: dict[str, progress.TaskID] = {}

        def update(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                for earlier in tasks.values():
                    bar.remove_task(earlier)
                tasks.clear()
                tasks[stage] = bar.add_task(printable(stage), total=None, count="")
            count = f"{done:,}/{total:,}" if total else f"{done:,}" if done else ""
            bar.update(tasks[stage], completed=done, total=total or None, count=count)

        yield update
