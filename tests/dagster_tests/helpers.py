"""Running real Dagster jobs in the test's process."""

import functools

import dagster as dg
import pyarrow as pa

from iceberg_orchestrate.dagster import IcebergCatalogResource, IcebergIOManager
from tests.support import pyiceberg_rows, rows

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def resources(branch=None, **options):
    return {"io_manager": IcebergIOManager(catalog=IcebergCatalogResource(branch=branch), namespace="db", **options)}


@functools.cache
def shared_instance():
    """For tests that do not look at what Dagster has stored. Making one takes about as long as a run."""
    return dg.DagsterInstance.ephemeral()


def run(*assets, **options):
    return dg.materialize(assets, QUIET, **{"resources": resources(), "instance": shared_instance(), **options})


def key_range(first, last):
    return {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}


def ids(*values):
    return pa.table({"id": pa.array(values, pa.int64())})


def constant(data, name="t", **options):
    return dg.asset(name=name, **options)(lambda: data)


def judged(catalog, name, *columns):
    """The table's rows, as PyIceberg reads them."""
    return rows(pyiceberg_rows(catalog.load_table(name)), *columns)


def metadata_of(result, node):
    return {key: value.value for key, value in result.asset_materializations_for_node(node)[0].metadata.items()}


def version_of(result, node):
    return result.asset_materializations_for_node(node)[0].tags["dagster/data_version"]


def warnings_of(instance, result):
    return [entry.user_message for entry in instance.all_logs(result.run_id) if entry.level == 30]


class Ticker:
    """Evaluates a sensor as the daemon does, and keeps its cursor."""

    def __init__(self, instance, sensor, assets=(), branch=None, **definitions):
        self.instance, self.sensor, self.cursor = instance, sensor, None
        self.resources = resources(branch)
        self.defs = dg.Definitions(assets=assets, sensors=[sensor], resources=self.resources, **definitions)

    def tick(self, keep_cursor=True):
        options = {"definitions": self.defs, "resources": self.resources}
        options |= {} if self.instance.is_ephemeral else {"instance_ref": self.instance.get_ref()}
        with dg.build_sensor_context(self.instance, self.cursor, **options) as context:
            result = self.sensor.evaluate_tick(context)
        for event in result.asset_events:
            self.instance.report_runless_asset_event(event)
        self.cursor = result.cursor if keep_cursor else self.cursor
        return result

    def partitions(self):
        return sorted(request.partition_key for request in self.tick().run_requests)
