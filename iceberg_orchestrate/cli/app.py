"""The command group."""

from __future__ import annotations

from typing import Any

import click

from ..version import __version__
from . import defining, diagnosing, erasing, following, loading, querying, reading, refs, rows, upkeep
from .failures import reported, warnings_shown
from .options import Session, catalog_options

_COMMANDS = (
    loading.load,
    *(reading.scan, querying.sql),
    *(reading.tables, reading.describe, reading.history, reading.files, reading.lineage),
    *(defining.create, defining.alter, defining.rename, defining.drop),
    *(rows.update, rows.delete, erasing.erase, rows.export),
    *(upkeep.health, upkeep.maintain, diagnosing.doctor),
    *(following.watch, following.consumers),
    *(refs.tag, refs.rollback, refs.undo),
)


class _App(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> click.Context:
        session = Session(tuple(args))
        with reported(session):
            return super().make_context(info_name, args or ["--help"], parent, **extra | {"obj": session})

    def invoke(self, ctx: click.Context) -> Any:
        with reported(ctx.obj), warnings_shown(ctx.obj):
            return super().invoke(ctx)


@click.group(
    "iceberg-orchestrate",
    cls=_App,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="With no catalog configured, tables are kept under $ICEBERG_ORCHESTRATE_HOME, or ~/.iceberg_orchestrate.",
)
@catalog_options
@click.version_option(__version__, message="%(prog)s %(version)s")
def main() -> None:
    """Load, read, change, watch and maintain Apache Iceberg tables."""
