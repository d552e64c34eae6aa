"""A table, and the files that wait for one, as Airflow assets."""

from __future__ import annotations

from datetime import timedelta
from typing import Any
from urllib.parse import quote

from ..errors import InvalidArgument, UnsupportedFeature
from ..run import OnChange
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
    """An Iceberg table as an Airflow asset, to use as a DAG's schedule or a task's outlet.

    While a DAG is scheduled on it, the triggerer watches the table for commits that change rows, whoever makes them.
    Airflow keeps whichever definition of an asset it parsed last, so give the same arguments in every file.

    Args:
        table: The table, as "namespace.table".
        branch: The branch to watch.
        iceberg_conn_id: The Airflow connection of the catalog.
        watch: Whether the triggerer watches the table. Without that, only outlets update the asset.
        poll_interval: The time between polls, as seconds or a timedelta.

    Raises:
        InvalidArgument: The name has no namespace, or an argument is a template.
        UnsupportedFeature: `watch` is true in Airflow 2.

    Example:
        >>> from airflow.sdk import DAG
        >>> from iceberg_orchestrate.airflow import iceberg_asset
        >>> dag = DAG("after_orders", schedule=iceberg_asset("shop.orders"))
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
    on_change: OnChange | None = None,
    min_age: timedelta | None = None,
    branch: str = "main",
    iceberg_conn_id: str = DEFAULT_CONN_ID,
    poll_interval: float | timedelta = 30,
) -> Asset:
    """A schedule that starts a DAG when there are files that a table has not loaded.

    Args:
        source: The `source` of the task that loads the files. The triggerer has to see them under the same paths.
        table: The table, as "namespace.table".
        load_name: The `load_name` of the task that loads the files.
        on_change: The `on_change` of that task. Unless it is "skip", a loaded file that has changed counts as new.
        min_age: The `min_age` of that task. Younger files do not count.
        branch: The branch that the files end up on.
        iceberg_conn_id: The Airflow connection of the catalog.
        poll_interval: The time between polls, as seconds or a timedelta.

    Raises:
        InvalidArgument: An argument is a template, or `source` holds credentials.
        UnsupportedFeature: This is Airflow 2. Use `IcebergNewFilesSensor` there.

    Example:
        >>> from airflow.sdk import DAG
        >>> from iceberg_orchestrate.airflow import IcebergWriteOperator, new_files_asset
        >>> with DAG("land_orders", schedule=new_files_asset("/landing/*.csv", "shop.orders")):
        ...     load = IcebergWriteOperator(task_id="load", table="shop.orders", source="/landing/*.csv", new_only=True)
    """
    address, seconds = _address(iceberg_conn_id, table, branch), _seconds(poll_interval)
    landing = Landing.of(source, load_name, on_change, min_age)
    if "{{" in landing.text or "{%" in landing.text:
        raise InvalidArgument(
            "new_files_asset cannot render templates, since its watcher runs outside any DAG run. Use a glob instead."
        )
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
