"""What Airflow's database holds for us: its triggers, and the state of an asset's watcher."""

import json

from iceberg_orchestrate.airflow import IcebergSnapshotSensor, asset_trigger, iceberg_asset
from iceberg_orchestrate.airflow.announcements import TableAddress, announcement_label
from iceberg_orchestrate.airflow.sensor import IcebergSnapshotTrigger
from iceberg_orchestrate.run import Run

ADDRESS = TableAddress("iceberg_default", "db.watched", "main")


def saved_state(catalog, schema, rows):
    """The watcher has seen one commit, whose task was still running. A second commit follows."""
    table = catalog.create_table(ADDRESS.table, schema)
    table.append(rows, run=Run("r1", job="dag", labels=announcement_label({ADDRESS: ("load", -1)})))
    events, cursor, promised = asset_trigger._look(ADDRESS, None, True, (), table)
    state = {"cursor": cursor, "promised": list(promised.values())}
    assert not events and state["promised"]
    table.append(rows, run=Run("r2"))
    wanted = IcebergSnapshotSensor(task_id="wait", table=ADDRESS.table, run_id="r2")._wanted({})
    saved = {
        "store": {asset_trigger.STATE_KEY: state},
        "watcher": iceberg_asset(ADDRESS.table, poll_interval=0.01).watchers[0].trigger.serialize(),
        "sensor": IcebergSnapshotTrigger(ADDRESS.conn_id, ADDRESS.table, wanted, 0.01).serialize(),
    }
    return json.loads(json.dumps(saved))
