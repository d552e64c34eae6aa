"""What differs between Airflow 3 and 2.11, and every use of what Airflow does not make public."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import airflow

AIRFLOW_3 = not airflow.__version__.startswith("2.")

if TYPE_CHECKING or AIRFLOW_3:
    from airflow.sdk import DAG, Asset, BaseOperator, BaseSensorOperator, Connection, PokeReturnValue, task
    from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory
else:
    from airflow.datasets import Dataset as Asset
    from airflow.decorators import task
    from airflow.decorators.base import DecoratedOperator, task_decorator_factory
    from airflow.models import DAG, BaseOperator, Connection
    from airflow.sensors.base import BaseSensorOperator, PokeReturnValue

try:
    from airflow.sdk.exceptions import AirflowNotFoundException, AirflowSkipException
except ImportError:
    if not TYPE_CHECKING:
        from airflow.exceptions import AirflowNotFoundException, AirflowSkipException

__all__ = [
    "AIRFLOW_3",
    "DAG",
    "AirflowSkipException",
    "Asset",
    "BaseOperator",
    "BaseSensorOperator",
    "DecoratedOperator",
    "PokeReturnValue",
    "asset_store",
    "configuration",
    "find_connection",
    "mask_secret",
    "require_reachable_secrets",
    "start_times",
    "task",
    "task_decorator_factory",
    "task_state",
]

_TRIES_KEY = "iceberg_orchestrate.tries"  # a stored format: {try number: ISO time}


def configuration() -> Any:
    try:
        from airflow.sdk.configuration import conf
    except ImportError:
        from airflow.configuration import conf
    return conf


def mask_secret(secret: str) -> None:
    if TYPE_CHECKING or AIRFLOW_3:
        from airflow.sdk.log import mask_secret as mask
    else:
        from airflow.utils.log.secrets_masker import mask_secret as mask
    mask(secret)


def find_connection(conn_id: str) -> Any:
    """The connection, or None."""
    try:
        if TYPE_CHECKING or AIRFLOW_3:
            return Connection.get(conn_id)
        return Connection.get_connection_from_secrets(conn_id)
    except AirflowNotFoundException:
        return None


def require_reachable_secrets(conn_id: str) -> None:
    """Airflow also says "not found" when a secrets backend or its API server is down. Ask again, and let that raise."""
    if TYPE_CHECKING or AIRFLOW_3:
        from airflow.sdk.execution_time import task_runner
        from airflow.sdk.execution_time.comms import GetConnection
        from airflow.sdk.execution_time.supervisor import ensure_secrets_backend_loaded as backends

        if supervisor := getattr(task_runner, "SUPERVISOR_COMMS", None):
            error = getattr(supervisor.send(GetConnection(conn_id=conn_id)), "error", None)
            if error is None or error.name != "CONNECTION_NOT_FOUND":
                raise ConnectionError("the API server did not confirm that it is missing")
    else:
        from airflow.configuration import ensure_secrets_loaded as backends
    if any(backend.get_connection(conn_id=conn_id) for backend in backends()):
        raise ConnectionError("a secrets backend first did not have it, and then did")


def start_times(context: Any, if_unknown: datetime) -> tuple[dict[int, datetime], datetime]:
    """When the earlier tries of this task instance began, and a time that all tries since its last clear share.

    `if_unknown` stands in for a start that was not recorded, and must be no later than it.
    """
    ti = context["ti"]
    if (store := context.get("task_state_store")) is None:
        history = {} if AIRFLOW_3 else _history(ti)
        return {n: history.get(n) or if_unknown for n in range(1, ti.try_number)}, context["dag_run"].start_date
    from airflow.sdk.execution_time.context import NEVER_EXPIRE

    # A try that is missing among others died before it could write. If all are, the store may have been emptied.
    known = {int(number): datetime.fromisoformat(start) for number, start in store.get(_TRIES_KEY, {}).items()}
    times = {ti.try_number: datetime.now(UTC)} | (known or dict.fromkeys(range(1, ti.try_number), if_unknown))
    store.set(_TRIES_KEY, {str(number): start.isoformat() for number, start in times.items()}, retention=NEVER_EXPIRE)
    return {number: start for number, start in times.items() if number < ti.try_number}, times[min(times)]


def _history(ti: Any) -> dict[int, datetime | None]:
    """Airflow 2's record of earlier tries, which has gaps."""
    from airflow.models.taskinstancehistory import TaskInstanceHistory as History
    from airflow.utils.session import create_session

    with create_session() as session:
        key = {name: getattr(ti, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        return {row.try_number: row.start_date for row in session.query(History).filter_by(**key)}


def asset_store(asset_name: str) -> Any:
    """An asset's state store, for the producer of a shared stream, to which Airflow hands none."""
    from airflow.sdk.execution_time.context import AssetStateStoreAccessor

    return AssetStateStoreAccessor(name=asset_name)


def task_state(dag_id: str, run_id: str, task_id: str, map_index: int) -> str | None:
    """From inside the triggerer. None if this Airflow has no such task instance, "" if it has not started."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    states = RuntimeTaskInstance.get_task_states(dag_id, map_index=map_index, task_ids=[task_id], run_ids=[run_id])
    return next((state or "" for state in states.get(run_id, {}).values()), None)
