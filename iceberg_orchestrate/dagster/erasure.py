"""A job for a person's right to be forgotten."""

import dagster as dg

from ..errors import InvalidArgument, UnsafeOperation
from ..maintenance.erasure_result import raise_if_incomplete
from ..run import Run
from ..steps.erasure import EraseRequest
from .resources import IcebergCatalogResource
from .sources import catalog_of


def erasure_job(
    table: str | None = None,
    *,
    namespace: str | None = None,
    catalog: IcebergCatalogResource | str | None = None,
    name: str = "iceberg_erasure",
) -> dg.JobDefinition:
    """A job that erases rows for good, as `Table.erase` does. It fails if the erasure is not complete.

    Its op, `erase`, is configured with `where`, `force` and `dry_run`. Dagster stores a run's configuration, so to keep
    a person's details out of it, read `where` from the environment, as `{"env": "NAME"}`.

    Args:
        table: The table, as "namespace.table".
        namespace: In place of `table`, every table in and below this namespace.
        catalog: Where table names are looked up: an `IcebergCatalogResource`, or the resource key of one or of an
            `IcebergIOManager`. By default, the default catalog.
        name: The job's name.

    Raises:
        InvalidArgument: Both `table` and `namespace` are given, or neither.

    Example:
        >>> from iceberg_orchestrate.dagster import erasure_job
        >>> job = erasure_job(namespace="crm")
    """
    if (table is None) == (namespace is None):
        raise InvalidArgument(f"The job {name!r} needs either table or namespace.")

    @dg.op(
        name=f"{name}_erase",
        out=dg.Out(dg.Nothing),  # nothing is stored: the default IO manager may well be the Iceberg one
        config_schema={
            "where": dg.Field(dg.StringSource, description="The rows to erase, such as customer = 7."),
            "force": dg.Field(bool, default_value=False, description="Go on past tags and lagging consumers."),
            "dry_run": dg.Field(bool, default_value=False, description="Report, and change nothing."),
        },
        required_resource_keys={catalog} if isinstance(catalog, str) else set(),
    )
    def erase(context: dg.OpExecutionContext) -> None:
        """Removes rows from every branch and snapshot, and their values from storage."""
        resource, config = catalog_of(catalog, context.resources), context.op_config
        if resource.diverts_writes and not config["dry_run"]:
            raise UnsafeOperation(
                f"Writes of this deployment go to the branch {resource.branch!r}, and an erasure changes every branch. "
                "Nothing was erased. Run it in the deployment that writes to main."
            )
        request = EraseRequest(table, namespace, config["where"], force=config["force"])
        run = Run(context.run.run_id, orchestrator="dagster", job=name, step="erase")
        results = request.carry_out(resource.load(), run, config["dry_run"])
        for result in results:
            context.log.info(str(result))
        raise_if_incomplete(results)

    @dg.job(name=name, description="Erases a person's rows from Iceberg tables, for good.")
    def job() -> None:
        erase.alias("erase")()

    return job
