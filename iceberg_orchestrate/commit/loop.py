"""The commit loop. Everything that changes a table goes through it, and it is the only place that retries."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..catalog.base import MAX_REREADS, Handle
from ..errors import CatalogError, CommitConflict, CommitUnknown, IcebergError, MissingFile, StorageError
from ..spec.manifests import Manifest
from ..spec.metadata import TableMetadata
from ..spec.updates import Update, cannot_land, may_have_expired, requirements_for, took_effect
from ..storage.files import Storage
from ..storage.redaction import raise_alone, redact
from ..storage.state import TableState

R = TypeVar("R")

logger = logging.getLogger("iceberg_orchestrate")


class Attempt:
    """One try at a commit. An operation reads `state`, and adds its updates with `apply`."""

    def __init__(self, base: TableState, manifests: dict[Hashable, Manifest]) -> None:
        self.base = base
        # Written by any attempt so far, by content. A slow retry would lose to faster writers every time.
        self.manifests = manifests
        self.updates: list[Update] = []
        self.read_refs: set[str] = set()  # refs that must not move, beyond those that the updates set
        self.metadata_files: list[str] = []  # the new manifests and manifest lists of its snapshots
        self.content_files: set[str] = set()  # data and delete files that its snapshots add
        self._state, self._applied = base, 0

    def apply(self, updates: Iterable[Update]) -> None:
        self.updates += updates

    @property
    def state(self) -> TableState:
        """The table with the updates so far."""
        self._state, self._applied = self._state.after(self.updates[self._applied :]), len(self.updates)
        return self._state

    @property
    def metadata(self) -> TableMetadata:
        return self.state.metadata


class Scratch:
    """Data and delete files that no snapshot owns yet. Each is entered before its first byte is written."""

    def __init__(self) -> None:
        self.files: set[str] = set()

    def add(self, location: str) -> str:
        self.files.add(location)
        return location

    def discard(self, storage: Storage, keep: Iterable[str] = ()) -> None:
        doomed, self.files = self.files.difference(keep), set()
        storage.delete_all(doomed)


@dataclass(frozen=True)
class Committed(Generic[R]):
    state: TableState  # at or after the commit
    result: R


class _Patience:
    """The `commit.retry.*` properties. With no count set, a writer keeps trying until the deadline."""

    def __init__(self, metadata: TableMetadata) -> None:
        self.retries = metadata.number("commit.retry.num-retries", 1 << 62)
        self.status_checks = metadata.number("commit.status-check.num-retries", 3)
        self._least = metadata.number("commit.retry.min-wait-ms", 10) / 1000
        self._most = metadata.number("commit.retry.max-wait-ms", 2000) / 1000
        self._status_wait = metadata.number("commit.status-check.min-wait-ms", 250) / 1000
        self._deadline = time.monotonic() + metadata.number("commit.retry.total-timeout-ms", 1_800_000) / 1000

    def allows(self, failures: int) -> bool:
        return failures <= self.retries and time.monotonic() < self._deadline

    def back_off(self, failures: int) -> None:
        ceiling = min(self._most, self._least * 2 ** min(failures, 20))
        # The system's generator: forked workers, and programs that seed `random`, must not wait in step.
        wait = random.SystemRandom().uniform(min(self._least, ceiling), ceiling)
        time.sleep(max(0.0, min(wait, self._deadline - time.monotonic())))

    def await_status(self, checks: int) -> None:
        time.sleep(self._status_wait * 2**checks)


def commit(
    handle: Handle, operation: Callable[[Attempt], R], scratch: Scratch | None = None, table_uuid: str | None = None
) -> Committed[R]:
    """Run `operation` on the fresh table and commit its updates, again and again until no other writer interferes.

    Afterwards the files in `scratch` belong to the table or are deleted, unless the outcome is unknown.
    """
    return _Loop(handle, operation, scratch or Scratch(), table_uuid).run()


class _Loop(Generic[R]):
    def __init__(self, handle: Handle, operation: Callable[[Attempt], R], scratch: Scratch, uuid: str | None) -> None:
        self.handle, self.operation, self.scratch, self.table_uuid = handle, operation, scratch, uuid
        self.attempts: list[Attempt] = []
        # Sent, and not known to have failed. While there is one, nothing may be deleted.
        self.in_doubt: list[tuple[Attempt, R]] = []

    def run(self) -> Committed[R]:
        try:
            winner, committed = self._retry(self.handle.load())
        except BaseException as error:
            if not self.in_doubt:
                self._clean_up(None)
                raise
            self.scratch.files = set()
            if isinstance(error, CommitUnknown) or not isinstance(error, Exception):
                raise
            raise_alone(self._unknown(error))
        if winner.updates or not self.in_doubt:
            self._clean_up(winner)
        self.scratch.files = set()
        return committed

    def _retry(self, state: TableState) -> tuple[Attempt, Committed[R]]:
        patience = _Patience(state.metadata)
        self.table_uuid = self.table_uuid or state.metadata.uuid
        failures = unknowns = vanished = 0
        while True:
            if state.metadata.uuid != self.table_uuid:
                raise CommitConflict(f"{state.name} was dropped and made anew during this write. Run the write again.")
            attempt = Attempt(state, self.attempts[-1].manifests if self.attempts else {})
            self.attempts.append(attempt)
            try:
                result = self.operation(attempt)
            except MissingFile:  # an expiry may have deleted what the attempt was reading
                state, vanished = self.handle.load(), vanished + 1
                if state.metadata_location == attempt.base.metadata_location or vanished > MAX_REREADS:
                    raise
                if landed := self._find_landed(state):
                    return landed
                continue
            if not attempt.updates:
                return attempt, Committed(state, result)
            requirements = requirements_for(state.metadata, attempt.updates, attempt.read_refs)
            self.in_doubt.append((attempt, result))
            try:
                return attempt, Committed(self.handle.backend.commit(state, requirements, attempt.updates), result)
            except Exception as error:
                failure = error
            failures += 1
            unknown = isinstance(failure, CommitUnknown) or not isinstance(failure, IcebergError)
            unknowns += unknown
            again = patience.allows(failures) and (isinstance(failure, CommitConflict) or unknown)
            if unknown:  # those that a reload has disproved count far less: some servers answer a lost race so
                again = again and max(len(self.in_doubt), unknowns // 10) <= patience.status_checks
            if again:
                logger.debug("Commit attempt %d on %s failed: %s", failures, state.name, type(failure).__name__)
                patience.await_status(len(self.in_doubt) - 1) if unknown else patience.back_off(failures)
            # Even a clear refusal is checked: a proxy may have sent the request twice.
            state = self._reload(patience)
            if landed := self._find_landed(state):
                return landed
            self.in_doubt = [
                (earlier, outcome)
                for earlier, outcome in self.in_doubt
                if (unknown or earlier is not attempt)
                and not cannot_land(earlier.base.metadata, earlier.updates, state.metadata)
            ]
            if any(may_have_expired(a.base.metadata, a.updates, state.metadata) for a, _ in self.in_doubt):
                raise self._unknown(failure)
            if not again:
                raise self._gave_up(failure, failures)

    def _reload(self, patience: _Patience) -> TableState:
        for checks in range(patience.status_checks):
            try:
                return self.handle.load()
            except (CatalogError, StorageError):
                patience.await_status(checks)
        return self.handle.load()

    def _find_landed(self, state: TableState) -> tuple[Attempt, Committed[R]] | None:
        for attempt, result in self.in_doubt:
            if took_effect(attempt.base.metadata, attempt.updates, state.metadata):
                return attempt, Committed(state, result)
        return None

    def _clean_up(self, winner: Attempt | None) -> None:
        """Once one attempt has landed no other can, since each requires the branch to be where it no longer is."""
        if self.attempts:
            self.scratch.files.update(path for attempt in self.attempts for path in attempt.metadata_files)
            keep = (*winner.content_files, *winner.metadata_files) if winner else ()
            self.scratch.discard(self.attempts[-1].base.storage, keep)

    def _gave_up(self, failure: Exception, failures: int) -> Exception:
        if isinstance(failure, CommitUnknown) or not isinstance(failure, IcebergError):
            if not self.in_doubt:
                return CatalogError(f"The commit to {self.handle.name} failed, and nothing was changed. Try again.")
            return self._unknown(failure)
        if not isinstance(failure, CommitConflict):
            return failure
        return CommitConflict(
            f"Other writers changed {self.handle.name} during each of {failures} attempts, and nothing was written. "
            "Try again, or raise the table's commit.retry.num-retries and commit.retry.total-timeout-ms."
        )

    def _unknown(self, cause: Exception) -> CommitUnknown:
        return CommitUnknown(
            f"It is not known whether the commit to {self.handle.name} happened "
            f"({redact(cause, self.handle.backend.properties)}). No file was deleted. "
            "Retry with the same Run, which writes only if it did not; without a Run, look at the table's history."
        )
