"""A step with one output, as a host would run it."""

from dataclasses import fields
from types import SimpleNamespace

from iceberg_orchestrate.steps.actions import Upsert, action_named
from iceberg_orchestrate.steps.output import Definition, Output
from iceberg_orchestrate.steps.step import Step


def output(catalog, table="db.t", mode=None, on=(), **options):
    definition = Definition(**{f.name: options.pop(f.name) for f in fields(Definition) if f.name in options})
    return Output(
        catalog, table, action=action_named(mode, Upsert(on) if on else None), definition=definition, **options
    )


def write(catalog, destination, data, run=None):
    """`destination` has the arguments of `output`."""
    to = output(catalog, run=run, **destination)
    (done,) = Step(lambda: [to]).commit([(to, data)])
    return SimpleNamespace(table=done.state and catalog.table(to.table), result=done.result, to_json=done.to_json)
