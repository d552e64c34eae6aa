"""A table as an Airflow asset."""

from __future__ import annotations

from datetime import timedelta

from ..errors import InvalidArgument, UnsupportedFeature
from .announcements import TableAddress
from .compat import AIRFLOW_3, Asset
from .connections import DEFAULT_CONN_ID


def iceberg_asset(
    table: str,
    *,
    branch: str = "main",
    iceberg_conn_id: str = DEFAULT_CONN_ID,
    watch: bool = True,
    poll_interval: float | timedelta = 30,
) -> Asset:
    """An asset to use as an outlet or as a schedule. Its watcher runs only while a DAG is scheduled on it.

    Airflow keeps whichever definition of an asset it parsed last, so give the same arguments in every file.
    """
    seconds = poll_interval.total_seconds() if isinstance(poll_interval, timedelta) else poll_interval
    if not isinstance(table, str) or "." not in table.strip(".") or "{{" in table + branch + iceberg_conn_id:
        raise InvalidArgument(f"{table!r} cannot be an asset. Give 'namespace.table', and no templates.")
    if not isinstance(seconds, int | float) or seconds <= 0:
        raise InvalidArgument(f"poll_interval={poll_interval!r} is not a length of time. Give seconds, above 0.")
    address = TableAddress(iceberg_conn_id, table, branch)
    if not AIRFLOW_3:
        if watch:
            raise UnsupportedFeature(
                "Airflow 2 has no asset watchers. Pass watch=False for a dataset that only outlets update, and wait "
                "for other writers with IcebergSnapshotSensor."
            )
        return Asset(uri=address.uri)
    watchers = []
    if watch:
        from airflow.sdk import AssetWatcher

        from .asset_trigger import IcebergAssetTrigger

        trigger = IcebergAssetTrigger(iceberg_conn_id, table, branch, float(seconds))
        watchers.append(AssetWatcher(name=f"commits to {address.name}", trigger=trigger))
    return Asset(name=address.name, uri=address.uri, group="iceberg", watchers=watchers)
