"""What differs between the versions of Airflow, and every use of what Airflow does not make public."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TypeVar, cast
from urllib.parse import quote

import airflow

AIRFLOW_VERSION = tuple(int(part) for part in airflow.__version__.split(".")[:2])
AIRFLOW_3 = AIRFLOW_VERSION >= (3, 0)

if TYPE_CHECKING or AIRFLOW_3:
    from airflow.sdk import DAG, Asset, BaseOperator, BaseSensorOperator, PokeReturnValue, task
    from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory
else:
    from airflow.datasets import Dataset as Asset
    from airflow.decorators import task
    from airflow.decorators.base import DecoratedOperator, task_decorator_factory
    from airflow.models import DAG, BaseOperator
    from airflow.sensors.base import BaseSensorOperator, PokeReturnValue

try:
    from airflow.sdk.exceptions import AirflowNotFoundException, AirflowSkipException
except ImportError:
    if not TYPE_CHECKING:
        from airflow.exceptions import AirflowNotFoundException, AirflowSkipException

__all__ = [
    "AIRFLOW_3",
    "AIRFLOW_VERSION",
    "DAG",
    "AirflowSkipException",
    "Asset",
    "BaseOperator",
    "BaseSensorOperator",
    "CronPartitions",
    "DecoratedOperator",
    "PokeReturnValue",
    "asset_store",
    "call_from_trigger",
    "configuration",
    "cron_partitions",
    "file_system",
    "find_connection",
    "log_url",
    "mask_secret",
    "require_reachable_secrets",
    "start_times",
    "task",
    "task_decorator_factory",
    "task_state",
    "templatable",
]

R = TypeVar("R")

_TRIES_KEY = "iceberg_orchestrate.tries"  # a stored format: {try number: ISO time}


def configuration() -> Any:
    try:
        from airflow.sdk.configuration import conf
    except ImportError:
        from airflow.configuration import conf
    return conf


def templatable(paths: Any) -> Any:
    """Airflow 3.0 and 3.1 take a Path's `resolve` for their own, and fail the task unless its file exists."""
    if AIRFLOW_VERSION not in ((3, 0), (3, 1)):
        return paths
    if type(paths) in (list, tuple):
        return [templatable(path) for path in paths]
    return str(paths) if isinstance(paths, PurePath) and not hasattr(paths, "samestore") else paths


def file_system(protocol: str, conn_id: str | None) -> Any:
    """As an ObjectStoragePath gets it, but from the connection as it is now: a path keeps the first for good."""
    if TYPE_CHECKING or AIRFLOW_VERSION >= (3, 1):
        from airflow.sdk.io import get_fs
    else:
        from airflow.io import get_fs
    return get_fs(protocol, conn_id)


def log_url(ti: Any) -> str | None:
    """The task instance's page. Early 3.0 gives a task none."""
    if url := getattr(ti, "log_url", None):
        return str(url)
    if AIRFLOW_VERSION != (3, 0):
        return None
    base = configuration().get("api", "base_url", fallback=None) or "http://localhost:8080"
    page = f"{base.rstrip('/')}/dags/{ti.dag_id}/runs/{quote(ti.run_id, safe='')}/tasks/{ti.task_id}"
    return page if ti.map_index in (None, -1) else f"{page}/mapped/{ti.map_index}"


def mask_secret(secret: str) -> None:
    if TYPE_CHECKING or AIRFLOW_VERSION >= (3, 1):
        from airflow.sdk.log import mask_secret as mask
    elif AIRFLOW_3:
        from airflow.sdk.execution_time.secrets_masker import mask_secret as mask
    else:
        from airflow.utils.log.secrets_masker import mask_secret as mask
    mask(secret)


def find_connection(conn_id: str) -> Any:
    """The connection, or None."""
    try:
        if _reads_database():
            from airflow.models import Connection as Stored

            return Stored.get_connection_from_secrets(conn_id)
        from airflow.sdk import Connection

        return Connection.get(conn_id)
    except AirflowNotFoundException:
        return None
    except Exception as error:
        if _says_not_found(getattr(error, "error", None)):  # early 3.0 passes the API server's answer on
            return None
        raise


def _reads_database() -> bool:
    """Whether connections come straight from Airflow's database. The SDK of 3.0 can ask only a supervisor."""
    return not AIRFLOW_3 or (AIRFLOW_VERSION == (3, 0) and _supervisor() is None)


def _says_not_found(response: Any) -> bool:
    return getattr(getattr(response, "error", None), "name", None) == "CONNECTION_NOT_FOUND"


def _supervisor() -> Any:
    """The channel over which Airflow 3's tasks and triggers ask it things, or None."""
    if not AIRFLOW_3:
        return None
    from airflow.sdk.execution_time import task_runner

    return getattr(task_runner, "SUPERVISOR_COMMS", None)


def require_reachable_secrets(conn_id: str) -> None:
    """Airflow also says "not found" when a secrets backend or its API server is down. Ask again, and let that raise."""
    if TYPE_CHECKING or not _reads_database():
        from airflow.sdk.execution_time.comms import GetConnection
        from airflow.sdk.execution_time.supervisor import ensure_secrets_backend_loaded as backends

        supervisor = _supervisor() if AIRFLOW_VERSION >= (3, 1) else None  # 3.0 raises for its API server itself
        if supervisor and not _says_not_found(supervisor.send(GetConnection(conn_id=conn_id))):
            raise ConnectionError("the API server did not confirm that it is missing")
    else:
        from airflow.configuration import ensure_secrets_loaded as backends
    if any(backend.get_connection(conn_id=conn_id) for backend in backends()):
        raise ConnectionError("a secrets backend first did not have it, and then did")


async def call_from_trigger(function: Callable[[], R], threads: Executor) -> R:
    """The one way for a trigger to run code that calls Airflow. Any other thread can hang the whole triggerer.

    Up to 3.2, a request finds its way back to the event loop only from a thread that asgiref has prepared.
    """
    from asgiref.sync import sync_to_async

    if hasattr(supervisor := _supervisor(), "send_request"):
        # Up to 3.0.2, the loop would take the answer that a thread is waiting for. So the loop has to stand still.
        while supervisor.lock.locked():
            await asyncio.sleep(0.01)
        return function()
    return await sync_to_async(function, thread_sensitive=False, executor=cast(Any, threads))()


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
    """From inside the triggerer. None if this Airflow cannot find the task instance, "" if it has not started."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    ask = RuntimeTaskInstance.get_task_states
    index: dict[str, Any] = {"map_index": map_index} if "map_index" in inspect.signature(ask).parameters else {}
    if map_index >= 0 and not index:  # 3.0.0 would answer for any instance of the task
        return None
    states = ask(dag_id, task_ids=[task_id], run_ids=[run_id], **index)
    return next((state or "" for state in states.get(run_id, {}).values()), None)


@dataclass(frozen=True)
class CronPartitions:
    """The moments of a CronPartitionTimetable and their keys, as this Airflow's scheduler works them out."""

    timezone: Any
    key_format: str
    key_of: Callable[[datetime], str]
    before: Callable[[datetime], datetime]
    after: Callable[[datetime], datetime]


def cron_partitions(timetable: Any) -> CronPartitions | None:
    """None for any other kind of timetable."""
    if not any(kind.__name__ == "CronPartitionTimetable" for kind in type(timetable).__mro__):
        return None
    from airflow.serialization.encoders import coerce_to_core_timetable

    core = coerce_to_core_timetable(timetable)
    names = ("_timezone", "_key_format", "_format_key", "_get_prev", "_get_next")
    return CronPartitions(*(getattr(core, name) for name in names))
