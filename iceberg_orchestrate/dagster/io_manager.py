"""The IO manager."""

import logging
from contextlib import AbstractContextManager
from typing import Any

import dagster as dg

from ..wording import in_the_words_of
from . import inputs, internals, keys, outputs
from .resources import TableStore


class IcebergIOManager(TableStore):
    """Stores each output as one snapshot of an Iceberg table, once, and loads inputs by their type annotation."""

    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        with _in_dagsters_words(context):
            outputs.store(self, context, obj)

    def load_input(self, context: dg.InputContext) -> Any:
        with _in_dagsters_words(context):
            return inputs.load(self, context)


def _in_dagsters_words(context: internals.Context) -> AbstractContextManager[None]:
    """Dagster shows only its own logger in a run's events."""
    return in_the_words_of(keys.spelled, lambda message: internals.log(context, logging.WARNING, message))
