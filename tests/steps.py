"""A step with one output, as a host would run it."""

from types import SimpleNamespace

from iceberg_orchestrate.steps.options import output_from
from iceberg_orchestrate.steps.step import Step


def output(catalog, table="db.t", mode=None, on=(), properties=None, alters=False, **options):
    return output_from(catalog, table, mode=mode, on=on, table_properties=properties, alter_table=alters, **options)


def write(catalog, destination, data, run=None):
    """`destination` has the arguments of `output`."""
    to = output(catalog, run=run, **destination)
    (done,) = Step(lambda: [to]).commit([(to, data)])
    return SimpleNamespace(table=done.state and catalog.table(to.table), result=done.result, to_json=done.to_json)
