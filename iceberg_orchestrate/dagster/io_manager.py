"""The IO manager."""

import logging
from contextlib import AbstractContextManager
from typing import Any

import dagster as dg

from ..wording import in_the_words_of
from . import inputs, internals, keys, outputs
from .resources import TableStore


class IcebergIOManager(TableStore):
    """Stores each asset or op output in an Iceberg table, exactly once, and loads inputs by their type annotation.

    The first write creates the table. By default a run overwrites its own partitions, or the whole table. An asset's
    metadata changes that, with keys such as `write_mode`, `partition_expr` and `on`.

    Args:
        catalog: An `IcebergCatalogResource`. By default, the default catalog.
        namespace: The namespace of the tables. By default an asset key's last prefix, or "public".
        preview_rows: How many rows a materialization shows, and so stores in Dagster's database. 0 shows none.
        webserver_url: The address of Dagster's UI. With it, each snapshot links to its run.

    Raises:
        ConfigurationError: An argument's name is unknown.

    Example:
        >>> import dagster as dg
        >>> from iceberg_orchestrate.dagster import IcebergIOManager
        >>> @dg.asset
        ... def prices():
        ...     return [{"item": "tea", "price": 3}]
        >>> defs = dg.Definitions(assets=[prices], resources={"io_manager": IcebergIOManager(namespace="shop")})
    """

    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        """Write an output to its table. Dagster calls it.

        Args:
            context: Dagster's output context.
            obj: What the asset or op returned.
        """
        with _in_dagsters_words(context):
            outputs.store(self, context, obj)

    def load_input(self, context: dg.InputContext) -> Any:
        """Read an input in the form of its type annotation, by default an Arrow table. Dagster calls it.

        Args:
            context: Dagster's input context.
        """
        with _in_dagsters_words(context):
            return inputs.load(self, context)


def _in_dagsters_words(context: internals.Context) -> AbstractContextManager[None]:
    """Dagster shows only its own logger in a run's events."""
    return in_the_words_of(keys.spelled, lambda message: internals.log(context, logging.WARNING, message))
