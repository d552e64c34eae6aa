"""A table, and the files that wait for one, as Airflow assets."""

from __future__ import annotations

from datetime import timedelta
from typing import Any
from urllib.parse import quote

from ..errors import InvalidArgument, UnsupportedFeature
from .announcements import TableAddress
from .compat import AIRFLOW_3, Asset
from .connections import DEFAULT_CONN_ID
from .landing import Landing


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
    address, seconds = _address(iceberg_conn_id, table, branch), _seconds(poll_interval)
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

        trigger = IcebergAssetTrigger(iceberg_conn_id, table, branch, seconds)
        watchers.append(AssetWatcher(name=f"commits to {address.name}", trigger=trigger))
    return Asset(name=address.name, uri=address.uri, group="iceberg", watchers=watchers)


def new_files_asset(
    source: Any,
    table: str,
    *,
    load_name: str | None = None,
    on_change: str | None = None,
    min_age: timedelta | None = None,
    branch: str = "main",
    iceberg_conn_id: str = DEFAULT_CONN_ID,
    poll_interval: float | timedelta = 30,
) -> Asset:
    """A schedule: it gets an event when `source` has files that `table` has not loaded. It needs Airflow 3.

    Give it the `source`, `load_name`, `on_change` and `min_age` of the task that loads them.
    """
    address, seconds = _address(iceberg_conn_id, table, branch), _seconds(poll_interval)
    landing = Landing.of(source, load_name, on_change, min_age)
    if "{{" in landing.text or "{%" in landing.text:
        raise InvalidArgument("A watcher belongs to no run, so nothing renders its templates. Give a glob instead.")
    if not AIRFLOW_3:
        raise UnsupportedFeature("Airflow 2 has no asset watchers. Wait for files with IcebergNewFilesSensor.")
    from airflow.sdk import AssetWatcher

    from .files_trigger import NewFilesAssetTrigger

    name = landing.asset_name(address)
    trigger = NewFilesAssetTrigger(iceberg_conn_id, table, branch, landing.text, seconds)
    watcher = AssetWatcher(name=f"new files for {address.name}", trigger=trigger)
    return Asset(name=name, uri=f"iceberg-files://watch/{quote(name, safe='')}", group="iceberg", watchers=[watcher])


def _address(conn_id: str, table: str, branch: str) -> TableAddress:
    if not isinstance(table, str) or "." not in table.strip(".") or "{{" in table + branch + conn_id:
        raise InvalidArgument(f"{table!r} cannot be an asset. Give 'namespace.table', and no templates.")
    return TableAddress(conn_id, table, branch)


def _seconds(poll_interval: float | timedelta) -> float:
    seconds = poll_interval.total_seconds() if isinstance(poll_interval, timedelta) else poll_interval
    if not isinstance(seconds, int | float) or seconds <= 0:
        raise InvalidArgument(f"poll_interval={poll_interval!r} is not a length of time. Give seconds, above 0.")
    return float(seconds)
