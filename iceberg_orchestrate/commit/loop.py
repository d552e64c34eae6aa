"""The commit loop. Everything that changes a table goes through it, and it is the only place that retries."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..catalog.base import MAX_REREADS, Handle
from ..errors import (
    CatalogError,
    CommitConflict,
    CommitUnknown,
    IcebergError,
    MissingFile,
    StorageError,
    pass_on_if_interrupt,
)
from ..spec.history import clock_problem
from ..spec.metadata import TableMetadata
from ..storage.redaction import raise_alone, redact
from ..storage.state import TableState
from .attempt import Attempt
from .outcome import Sent
from .scratch import Scratch

R = TypeVar("R")

logger = logging.getLogger("iceberg_orchestrate")

_BURST = 8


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

    def back_off(self, failures: int, catches_up: bool) -> None:
        """An attempt that has to read what arrived during a wait is slow, and loses to a steady writer every time.

        The one right after it has little left to read. So such attempts go in bursts, with a wait between those.
        """
        failures, within_burst = divmod(failures, _BURST) if catches_up else (failures, 0)
        if within_burst:
            return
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

    Afterwards `scratch` holds the files that the table surely does not own. Its owner discards them.
    """
    return _Loop(handle, operation, scratch or Scratch(), table_uuid).run()


class _Loop(Generic[R]):
    def __init__(self, handle: Handle, operation: Callable[[Attempt], R], scratch: Scratch, uuid: str | None) -> None:
        self.handle, self.operation, self.scratch, self.table_uuid = handle, operation, scratch, uuid
        self.last: Attempt | None = None
        self.metadata_files: set[str] = set()  # of the attempts before the last
        self.in_doubt: list[Sent[R]] = []  # not known to have failed. While there is one, nothing may be deleted
        self.handed_over: set[str] = set()  # taken from the scratch

    def run(self) -> Committed[R]:
        try:
            winner, committed = self._retry(self.handle.load())
        except BaseException as error:
            if not self.in_doubt:
                self._clean_up(None)
                raise
            if isinstance(error, CommitUnknown) or not isinstance(error, Exception):
                raise
            raise_alone(self._unknown(error))
        if winner.updates or not self.in_doubt:
            self._clean_up(winner)
        return committed

    def _retry(self, state: TableState) -> tuple[Attempt, Committed[R]]:
        patience = _Patience(state.metadata)
        self.table_uuid = self.table_uuid or state.metadata.uuid
        failures = unknowns = vanished = 0
        while True:
            if state.metadata.uuid != self.table_uuid:
                raise CommitConflict(f"{state.name} was dropped and made anew during this write. Run the write again.")
            self.metadata_files.update(self.last.metadata_files if self.last else ())
            self.last = attempt = Attempt(state, self.last.manifests if self.last else {})
            try:
                result = self.operation(attempt)
            except MissingFile:  # an expiry may have deleted what the attempt was reading
                state, vanished = self.handle.load(), vanished + 1
                if state.metadata_location == attempt.base.metadata_location or vanished > MAX_REREADS:
                    raise
                if landed := self._find_landed(state):
                    return landed
                self._settle(state, None)
                continue
            if not attempt.updates:
                return attempt, Committed(state, result)
            if not failures and (problem := clock_problem(state.metadata)):
                logger.warning("%s: %s", state.name, problem)
            sent = self._hand_over(attempt, result)
            try:
                return attempt, Committed(self.handle.backend.commit(state, sent.requirements, attempt.updates), result)
            except Exception as error:
                pass_on_if_interrupt(error)
                failure = error
            failures += 1
            unknown = isinstance(failure, CommitUnknown) or not isinstance(failure, IcebergError)
            unknowns += unknown
            again = patience.allows(failures) and (isinstance(failure, CommitConflict) or unknown)
            if unknown:  # those that a reload has disproved count far less: some servers answer a lost race so
                again = again and max(len(self.in_doubt), unknowns // 10) <= patience.status_checks
            if again:
                logger.debug("Commit attempt %d on %s failed: %s", failures, state.name, type(failure).__name__)
                if unknown:
                    patience.await_status(len(self.in_doubt) - 1)
                else:
                    patience.back_off(failures, attempt.catches_up)
            # Even a clear refusal is checked: a proxy may have sent the request twice.
            state = self._reload(patience)
            if landed := self._find_landed(state):
                return landed
            self._settle(state, None if unknown or sent.left_traces(state) else sent, failure)
            if not again:
                raise self._gave_up(failure, failures)

    def _hand_over(self, attempt: Attempt, result: R) -> Sent[R]:
        sent = Sent.of(attempt, result)
        self.in_doubt.append(sent)
        self.handed_over |= self.scratch.files & attempt.content_files
        self.scratch.files -= attempt.content_files
        return sent

    def _reload(self, patience: _Patience) -> TableState:
        for checks in range(patience.status_checks):
            try:
                return self.handle.load()
            except (CatalogError, StorageError):
                patience.await_status(checks)
        return self.handle.load()

    def _find_landed(self, state: TableState) -> tuple[Attempt, Committed[R]] | None:
        landed = next((sent for sent in self.in_doubt if sent.has_landed(state.metadata)), None)
        return (landed.attempt, Committed(state, landed.result)) if landed else None

    def _settle(self, state: TableState, refused: Sent[R] | None, failure: Exception | None = None) -> None:
        """Forget the attempts that have surely failed. Going on after one that may be hidden could repeat it."""
        self.in_doubt = [s for s in self.in_doubt if s is not refused and not s.cannot_land(state.metadata)]
        if any(sent.may_be_hidden(state.metadata) for sent in self.in_doubt):
            raise self._unknown(failure or "its snapshot may have been expired")

    def _clean_up(self, winner: Attempt | None) -> None:
        """Once one attempt has landed no other can, since each requires the branch to be where it no longer is."""
        self.scratch.files |= self.handed_over.difference(winner.content_files if winner else ())
        if self.last:
            written = self.metadata_files.union(self.last.metadata_files)
            self.last.base.storage.delete_all(written.difference(winner.metadata_files if winner else ()))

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

    def _unknown(self, cause: Exception | str) -> CommitUnknown:
        return CommitUnknown(
            f"It is not known whether the commit to {self.handle.name} happened "
            f"({redact(cause, self.handle.backend.properties)}). No file was deleted. "
            "Retry with the same Run, which writes only if it did not; without a Run, look at the table's history."
        )
