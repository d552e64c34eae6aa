"""Trying a user's own catalog and storage on scratch tables, to tell which guarantees hold there."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from ..api.catalog import Catalog
from ..catalog.base import parse_identifier
from ..errors import IcebergError, NoSuchNamespace, NoSuchTable
from ..storage.state import TableState
from .probes import PROBES, Limited, Outcome, Trial


@dataclass(frozen=True)
class Verdict:
    check: str
    guarantee: str
    outcome: Outcome
    found: str = ""  # for any outcome but "ok": what happened, and what to change

    @property
    def is_denied(self) -> bool:
        return self.outcome in ("limited", "failed")


def examine(catalog: Catalog, namespace: str | None) -> Generator[Verdict, None, None]:
    """The last verdict is on the removal of all that this made. Close the iterator to have that done early."""
    name = f"orchestrate_doctor_{uuid.uuid4().hex[:12]}"
    trial, stopped_by = Trial(catalog, parse_identifier(namespace or name, least=1), name), ""
    try:
        for probe in PROBES:
            outcome: Outcome = "skipped" if stopped_by else "ok"
            found = f"It needs {stopped_by!r} to pass." if stopped_by else ""
            try:
                if not stopped_by:
                    probe.run(trial)
            except Limited as limit:
                outcome, found = "limited", str(limit)
            except IcebergError as error:
                outcome, found = "failed", str(error)
                stopped_by = probe.name if probe.is_basic else ""
            yield Verdict(probe.name, probe.guarantee, outcome, found)
    finally:
        left = list(_clean_up(trial))
    yield Verdict("clean-up", "The scratch tables are gone", "failed" if left else "ok", " ".join(left))


def _clean_up(trial: Trial) -> Iterator[str]:
    """Yields a sentence on each thing that is left."""
    for identifier in trial.tables:
        try:
            with contextlib.suppress(NoSuchTable, NoSuchNamespace):
                state = trial.catalog.table(identifier)._handle.load()
                _drop(trial.catalog, state)
                if count := _sweep(state, trial.name):
                    yield f"{count} file(s) could not be deleted below {state.metadata.location}. Remove that folder."
        except IcebergError as error:
            yield f"The table {'.'.join(identifier)} is left, so drop it yourself. {error}"
    try:
        with contextlib.suppress(NoSuchNamespace):
            if trial.made_namespace:
                trial.catalog.drop_namespace(trial.namespace)
    except IcebergError as error:
        yield f"The namespace {'.'.join(trial.namespace)} is left, so drop it yourself. {error}"


def _drop(catalog: Catalog, state: TableState) -> None:
    try:
        catalog.drop_table(state.identifier, purge=True)
    except NoSuchTable:
        raise
    except IcebergError:  # a purge reads the table's files, which may be just what does not work
        catalog.drop_table(state.identifier)


def _sweep(state: TableState, own_name: str) -> int:
    """What no snapshot leads to. A folder without our random name may be shared, and is the catalog's to clear."""
    location, storage = state.metadata.location, state.storage
    if own_name not in location:
        return 0
    try:
        files = [file.location for file in storage.list_files(location)]
    except IcebergError:  # access to a table's storage may end with the table
        return 0
    left = storage.delete_all(files)
    storage.remove_empty_folders(location)
    if own_name in (parent := location.rpartition("/")[0]).rpartition("/")[2]:
        storage.remove_empty_folders(parent)
    return len(left)
