"""The doctor's checks. Each returns if its guarantee holds, and otherwise raises what it found and what to change."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, TypeAlias

import pyarrow as pa

from ..api.catalog import Catalog
from ..api.table import Table
from ..catalog import abilities
from ..catalog.base import Identifier
from ..catalog.refusals import Refused
from ..commit.attempt import Attempt
from ..commit.change import Change
from ..commit.snapshots import new_snapshot_id, stage_snapshot
from ..errors import CommitConflict, IcebergError, NoSuchNamespace, UnsupportedFeature
from ..run import Run
from ..spec.metadata import MAIN, now_ms
from ..spec.updates import requirements_for
from ..storage.metadata_files import data_folder

Outcome: TypeAlias = Literal["ok", "limited", "failed", "skipped"]

_SCHEMA = pa.schema([("id", pa.int64())])
_PROPERTIES = {"gc.enabled": "true", "commit.retry.total-timeout-ms": "60000"}
_RACERS, _RACES = 4, 8
_CLOCK_TOLERANCE_MS = 60_000
_UNSAFE = "Do not let two writers, maintenance included, use one table in this catalog at the same time."


class Limited(Exception):
    """A feature is missing, and no row is at risk."""


class Broken(IcebergError):
    """A guarantee does not hold."""


@dataclass
class Trial:
    catalog: Catalog
    namespace: Identifier
    name: str  # in the name of all that it makes
    made_namespace: bool = False
    tables: list[Identifier] = field(default_factory=list)

    def new_table(self) -> Table:
        self.tables.append((*self.namespace, f"{self.name}_{len(self.tables)}"))  # first, as the answer may be lost
        return self.catalog.create_table(self.tables[-1], _SCHEMA, properties=_PROPERTIES)

    @property
    def table(self) -> Table:
        return self.catalog.table(self.tables[0])


@dataclass(frozen=True)
class Probe:
    name: str
    guarantee: str
    run: Callable[[Trial], None]
    is_basic: bool = False  # no later one can work without it


def _login(trial: Trial) -> None:
    trial.catalog.table_exists((*trial.namespace, trial.name))


def _create(trial: Trial) -> None:
    try:
        trial.catalog.list_tables(trial.namespace)
    except NoSuchNamespace:
        trial.made_namespace = True
    except IcebergError:  # a user who may create tables need not be allowed to list them
        pass
    trial.made_namespace |= trial.namespace == (trial.name,)
    try:
        trial.new_table()
    except IcebergError as error:
        hint = " If this user may not make a namespace, name one in which it may make tables." * trial.made_namespace
        raise Broken(f"{error}{hint}") from None


def _storage(trial: Trial) -> None:
    trial.table.append(_rows(1), run=Run("first"))
    _require_once(trial.table, [1], "A row was written, and did not come back once. Check the storage's settings.")


def _retries(trial: Trial) -> None:
    trial.table.append(_rows(2), run=Run("second"))
    trial.table.append(_rows(1), run=Run("first"))
    _require_once(
        trial.table,
        [1, 2],
        "A retried append doubled its row: the catalog does not give a snapshot's summary back. If it shows only the "
        f"current snapshot, set {abilities.HISTORY}=false; otherwise use overwrites and upserts, and no appends.",
    )


def _checkpoints(trial: Trial) -> None:
    table = trial.table
    with _unless_refused("Checkpoints and incremental inputs need table properties, and are refused here."):
        table.append(_rows(3), consumed=table.checkpoint("doctor").advanced_to(3))
    table.append(_rows(4))
    if table.checkpoint("doctor").value != 3 or not any("doctor" in key for key in table.properties):
        raise Broken("The catalog lost a table property. Do not use checkpoints or incremental inputs with it.")


def _racing(trial: Trial) -> None:
    table = trial.new_table()
    _require_stale_commit_refused(table)
    # Each racer has a client of its own, unless the catalog lives in this one's memory.
    catalogs = [Catalog(copy.copy(trial.catalog._backend)) for _ in range(_RACERS)]
    racers = [(c if c.table_exists(trial.tables[-1]) else trial.catalog).table(trial.tables[-1]) for c in catalogs]
    start = threading.Barrier(_RACERS)

    def race(number: int) -> None:
        try:
            with racers[number % _RACERS].transaction() as write:
                write.append(_rows(number))
                with contextlib.suppress(threading.BrokenBarrierError):  # another has failed, and says why
                    start.wait()
        except BaseException:
            start.abort()
            raise

    numbers = list(range(100, 100 + _RACERS * _RACES))
    with ThreadPoolExecutor(_RACERS) as pool:
        try:
            for first in range(0, len(numbers), _RACERS):
                list(pool.map(race, numbers[first : first + _RACERS]))
        finally:
            start.abort()
    if lost := len(set(numbers) - set(_ids(table))):
        raise Broken(f"The catalog confirmed {len(numbers)} simultaneous commits, and lost {lost} of them. {_UNSAFE}")
    _require_once(table, numbers, f"Simultaneous commits doubled a row. {_UNSAFE}")


def _require_stale_commit_refused(table: Table) -> None:
    table.append(_rows(1))
    stale = Attempt(table._handle.load(), {})
    stage_snapshot(stale, MAIN, Change(), new_snapshot_id(), {})
    table.append(_rows(2))
    try:
        table._handle.backend.commit(stale.base, requirements_for(stale.base.metadata, stale.updates), stale.updates)
    except (CommitConflict, Refused):
        stale.base.storage.delete_all(stale.metadata_files)
        return
    raise Broken(f"The catalog took a commit that was made on an old state, and so lost the one between. {_UNSAFE}")


def _history(trial: Trial) -> None:
    table, earlier = trial.table, trial.table.snapshot()
    ids = _ids(table)
    table.append(_rows(5))
    if earlier and abilities.keeps_history(state := table._handle.load()) and earlier.id in state.metadata.snapshots:
        if sorted(table.scan(snapshot_id=earlier.id).to_arrow()["id"].to_pylist()) != ids:
            raise Broken("An earlier snapshot came back with other rows. Do not use time travel or incremental inputs.")
        return
    if not abilities.is_known_to_hide_history(table._handle.load()):
        raise Broken(
            f"The catalog shows only the current snapshot, and does not say so. Set {abilities.HISTORY}=false on it. "
            "Until then, orphan removal can delete files that its hidden snapshots need."
        )
    raise Limited(
        "The catalog shows only the current snapshot. Incremental inputs, rollback, undo and orphan removal are "
        "refused, and a table property remembers the last 500 runs."
    )


def _tags(trial: Trial) -> None:
    table = trial.table
    with _unless_refused("Consumers go on without leases, so keep more history than they lag.", _NO_REFS):
        tagged = table.create_tag("doctor")
    if (found := table.snapshot(ref="doctor")) is None or found.id != tagged:
        raise Broken(f"The catalog took a tag, and did not keep it. {_NO_REFS}")
    table.drop_tag("doctor")
    if abilities.is_s3_tables((state := table._handle.load()).storage.properties) and abilities.takes_leases(state):
        raise Limited(
            "S3 Tables stops its own expiry of a table with a tag or branch, and a lease is a tag. Expire with this "
            f"library, or set {abilities.REFS}=false."
        )


def _branches(trial: Trial) -> None:
    table, before = trial.table, _ids(trial.table)
    with _unless_refused("Audits run without a branch. Staging and branch deployments are refused.", _NO_REFS):
        table.append(_rows(6), branch="doctor")
    if _ids(table) != before:
        raise Broken(f"A write to a branch changed main. {_NO_REFS}")
    table.publish("doctor")
    table.drop_branch("doctor")
    _require_once(table, [6], f"A branch was published, and its row is not on main once. {_NO_REFS}")


def _several_snapshots(trial: Trial) -> None:
    limit = "A transaction with several writes to one table is refused. Make each a single overwrite or upsert."
    with _unless_refused(limit), trial.table.transaction() as write:
        write.append(_rows(7))
        write.append(_rows(8))
    _require_once(trial.table, [7, 8], "A commit of two snapshots lost or doubled a row. Write once in a transaction.")


def _two_tables(trial: Trial) -> None:
    limit = (
        "catalog.transaction(), published_together and other_tables are refused. Write the tables in separate steps."
    )
    with _unless_refused(limit), trial.catalog.transaction() as change:
        tables = [trial.table, trial.new_table()]
        for table in tables:
            change.table(table._handle.identifier).append(_rows(9))
    for table in tables:
        _require_once(table, [9], "A commit to two tables reached only one. Do not use transactions over tables.")


def _deletes(trial: Trial) -> None:
    state = trial.table._handle.load()
    location = f"{data_folder(state.metadata)}/{trial.name}.parquet"
    if not state.storage.may_delete(location):
        raise Limited("s3.delete-enabled is false, so expiry frees no space. Have a lifecycle rule do that.")
    try:
        state.storage.write(location, b"doctor")
        is_listed = any(trial.name in file.location for file in state.storage.list_files(state.metadata.location))
        state.storage.delete(location)
    except IcebergError as error:
        state.storage.delete_all([location])
        raise Limited(
            f"Leave expiry and orphan removal to the service, or allow listing and deleting. {error}"
        ) from None
    if state.storage.exists(location) or (location.startswith(state.metadata.location) and not is_listed):
        raise Limited("The storage's listings or deletes lag behind. Leave orphan removal to the service.")


def _expiry(trial: Trial) -> None:
    table, before = trial.table, _ids(trial.table)
    with _unless_refused("Leave maintenance to the service."):
        table.compact()
        table.expire_snapshots(timedelta(0))
    if _ids(table) != before:
        raise Broken("Compaction and expiry changed the table's rows. Do not maintain tables of this catalog.")


def _clock(trial: Trial) -> None:
    """A catalog's server dates a commit that adds no snapshot, and the storage dates each file."""
    table, began = trial.table, now_ms()
    with contextlib.suppress(Refused):
        table.set_properties({"comment": trial.name})
    state = table._handle.load()
    stamps = {"catalog": state.metadata.document["last-updated-ms"]} if "comment" in state.metadata.properties else {}
    folder = f"{state.metadata.location}/{trial.name}"
    with contextlib.suppress(IcebergError):
        state.storage.write(f"{folder}/clock", b"doctor")
        dated = [file.modified_ms for file in state.storage.list_files(folder) if file.modified_ms]
        stamps |= {"storage": dated[0]} if dated else {}
    state.storage.delete_all([f"{folder}/clock"])
    if not stamps:
        raise Limited("Neither the catalog nor the storage told its time. Check this machine's clock yourself.")
    for who, stamp in stamps.items():
        if abs(gap := stamp - min(max(stamp, began), now_ms())) > _CLOCK_TOLERANCE_MS:
            raise Broken(
                f"The {who}'s clock is {abs(gap) // 1000:,} s {'ahead of' if gap > 0 else 'behind'} this machine's. "
                "Expiry, orphan removal and reading as of a time go by both. Correct the wrong one."
            )


_NO_REFS = f"Set {abilities.REFS}=false on the catalog."

PROBES = (
    Probe("login", "The catalog answers this user", _login, is_basic=True),
    Probe("create", "Tables can be created", _create, is_basic=True),
    Probe("storage", "Rows can be written and read", _storage, is_basic=True),
    Probe("retries", "A retried run writes once", _retries),
    Probe("checkpoints", "A checkpoint is committed with its rows", _checkpoints),
    Probe("races", "Of racing commits none is lost", _racing),
    Probe("history", "Time travel, rollback and incremental inputs work", _history),
    Probe("tags", "Leases keep what a consumer has not read", _tags),
    Probe("branches", "Writes can be staged and published", _branches),
    Probe("transactions", "One commit takes several writes", _several_snapshots),
    Probe("two tables", "One commit takes several tables", _two_tables),
    Probe("deletes", "Unused files can be found and deleted", _deletes),
    Probe("maintenance", "Compaction and expiry keep the rows", _expiry),
    Probe("clock", "The clocks agree within a minute", _clock),
)


@contextlib.contextmanager
def _unless_refused(consequence: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except UnsupportedFeature:
        raise Limited(consequence) from None
    except Refused as refusal:
        raise Limited(" ".join(filter(None, [consequence, advice, f"The catalog said: {refusal.words}."]))) from None


def _rows(number: int) -> pa.Table:
    return pa.table({"id": [number]}, _SCHEMA)


def _ids(table: Table) -> list[int]:
    return sorted(table.scan().to_arrow()["id"].to_pylist())


def _require_once(table: Table, numbers: list[int], otherwise: str) -> None:
    found = _ids(table)
    if any(found.count(number) != 1 for number in numbers):
        raise Broken(otherwise)
