"""The command doctor."""

from __future__ import annotations

import contextlib
import shutil
import sys
import textwrap
from dataclasses import asdict, replace

import click

from .failures import Exit
from .options import Session, format_option, in_session

_INDENT = " " * 23


@click.command()
@click.argument("namespace", required=False)
@format_option()
@in_session
def doctor(session: Session, namespace: str | None, output_format: str) -> None:
    """Try the catalog and its storage, and say which guarantees hold.

    It makes scratch tables in NAMESPACE, or in a namespace of its own, and removes them. No other table is touched.
    """
    from ..steps.doctor import examine
    from .output import say, show

    verdicts = []
    with contextlib.closing(examine(session.catalog, namespace)) as examination:
        for verdict in examination:
            verdicts.append(verdict := replace(verdict, found=session.without_secrets(verdict.found)))
            if output_format == "table":
                say(f"{verdict.outcome:<9}{verdict.check:<14}{verdict.guarantee}{': no' * verdict.is_denied}")
                for line in _wrapped(verdict.found if verdict.is_denied else ""):
                    say(_INDENT + line)
    if output_format != "table":
        records = list(map(asdict, verdicts))
        show(output_format, records, records[0], {}, "")
    if any(verdict.outcome == "failed" for verdict in verdicts):
        raise click.exceptions.Exit(Exit.UNHEALTHY)


def _wrapped(text: str) -> list[str]:
    """A pipe gets whole lines, for grep."""
    width = max(shutil.get_terminal_size().columns - len(_INDENT), 30) if sys.stdout.isatty() else sys.maxsize
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
