"""The commit loop. Everything that changes a table goes through it, and it is the only place that retries."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from ..catalog.abilities import HISTORY, require_able
from ..catalog.base import MAX_REREADS, Handle, TableCommit
from ..catalog.refusals import Busy, Refused
from ..errors import (
    CatalogError,
    CommitConflict,
    CommitUnknown,
    IcebergError,
    InvalidArgument,
    MissingFile,
    StorageError,
    pass_on_if_interrupt,
)
from ..spec.history import clock_problem
from ..storage.redaction import raise_alone, redact
from ..storage.state import TableState
from . import key_ledger
from .attempt import Attempt
from .outcome import Round
from .patience import Patience
from .scratch import Scratch

R = TypeVar("R")

logger = logging.getLogger("iceberg_orchestrate")


@dataclass(frozen=True)
class Committed(Generic[R]):
    state: TableState  # at or after the commit
    result: R


@dataclass(frozen=True)
class Together(Generic[R]):
    states: Sequence[TableState]  # at or after the commit
    result: R


@dataclass(frozen=True)
class Target:
    """A table of a commit. Afterwards `scratch` holds the files that it surely does not own, to be discarded."""

    handle: Handle
    scratch: Scratch = field(default_factory=Scratch)
    uuid: str | None = None


def commit(
    handle: Handle, operation: Callable[[Attempt], R], scratch: Scratch | None = None, table_uuid: str | None = None
) -> Committed[R]:
    """Run `operation` on the fresh table and commit its updates, again and again until no other writer interferes."""
    done = commit_together([Target(handle, scratch or Scratch(), table_uuid)], lambda attempts: operation(attempts[0]))
    return Committed(done.states[0], done.result)


def commit_together(targets: Sequence[Target], operation: Callable[[Sequence[Attempt]], R]) -> Together[R]:
    """The same for tables of one catalog, with an attempt for each. All of them change, or none does."""
    return _Loop(targets, operation).run()


class _Table:
    """One table's attempts, and the files that they wrote."""

    def __init__(self, target: Target) -> None:
        self.handle, self.scratch, self.uuid = target.handle, target.scratch, target.uuid
        self.last: Attempt | None = None
        self.metadata_files: set[str] = set()  # of the attempts before the last
        self.handed_over: set[str] = set()  # taken from the scratch

    def attempt_on(self, state: TableState) -> Attempt:
        self.uuid = self.uuid or state.metadata.uuid
        if state.metadata.uuid != self.uuid:
            raise CommitConflict(f"{state.name} was dropped and re-created during this write. Run the write again.")
        self.metadata_files.update(self.last.metadata_files if self.last else ())
        self.last = Attempt(state, self.last.manifests if self.last else {})
        return self.last

    def hand_over(self, attempt: Attempt) -> None:
        self.handed_over |= self.scratch.files & attempt.content_files
        self.scratch.files -= attempt.content_files

    def clean_up(self, winner: Attempt | None) -> None:
        self.scratch.files |= self.handed_over.difference(winner.content_files if winner else ())
        if self.last:
            written = self.metadata_files.union(self.last.metadata_files)
            self.last.base.storage.delete_all(written.difference(winner.metadata_files if winner else ()))


def _with_ledger_begun(table: _Table, attempt: Attempt, answer: TableState) -> TableState:
    """For a catalog that turns out to keep no history, while the keys that it has just hidden are still at hand."""
    if not key_ledger.lost_its_history(attempt, answer):
        return answer
    try:
        commit(table.handle, partial(key_ledger.mark_without_history, attempt.metadata), table_uuid=table.uuid)
        logger.warning("The catalog of %s keeps no history. Set %s=false on it, for all tables.", answer.name, HISTORY)
    except IcebergError as error:
        logger.warning(
            "The catalog of %s keeps no history, and that could not be recorded in the table's properties. %s",
            answer.name,
            error,
        )
    return answer


class _Loop(Generic[R]):
    def __init__(self, targets: Sequence[Target], operation: Callable[[Sequence[Attempt]], R]) -> None:
        self.tables, self.operation = list(map(_Table, targets)), operation
        self.backend, self.name = targets[0].handle.backend, " and ".join(target.handle.name for target in targets)
        self.in_doubt: list[Round[R]] = []  # not known to have failed. While there is one, nothing may be deleted

    def run(self) -> Together[R]:
        try:
            winner, committed = self._retry(self._load())
        except BaseException as error:
            if not self.in_doubt:
                self._clean_up(None)
                raise
            if isinstance(error, CommitUnknown) or not isinstance(error, Exception):
                raise
            raise_alone(self._unknown(error))
        if any(attempt.updates for attempt in winner) or not self.in_doubt:
            self._clean_up(winner)
        return committed

    def _retry(self, states: Sequence[TableState]) -> tuple[Sequence[Attempt], Together[R]]:
        if len(states) > len({state.metadata.uuid or state.name for state in states}):
            raise InvalidArgument(
                f"This transaction names the same table twice, among {self.name}. Use one spelling of its name."
            )
        patience = Patience(states[0].metadata)
        failures = unknowns = refusals = vanished = 0
        while True:
            attempts = [table.attempt_on(state) for table, state in zip(self.tables, states, strict=True)]
            try:
                result = self.operation(attempts)
            except MissingFile:  # an expiry may have deleted what the attempt was reading
                seen, states, vanished = [s.metadata_location for s in states], self._load(), vanished + 1
                if seen == [state.metadata_location for state in states] or vanished > MAX_REREADS:
                    raise
                if landed := self._find_landed(states):
                    return landed
                self._settle(states, None)
                continue
            if not any(attempt.updates for attempt in attempts):
                return attempts, Together(states, result)
            for state in () if failures else states:
                if problem := clock_problem(state.metadata):
                    logger.warning("%s: %s", state.name, problem)
            sent = self._hand_over(attempts, result)
            try:
                answers = self._send(sent)
            except Exception as error:
                pass_on_if_interrupt(error)
                failure = error
            else:
                return attempts, Together(list(map(_with_ledger_begun, self.tables, attempts, answers)), result)
            failures += 1
            unknown = isinstance(failure, CommitUnknown) or not isinstance(failure, IcebergError)
            unknowns += unknown
            refusals = refusals + 1 if isinstance(failure, Refused) and failure.may_pass else 0
            again = patience.allows(failures) and (isinstance(failure, CommitConflict) or unknown or refusals > 0)
            again = again and patience.allows_refusals(refusals)
            if unknown:  # those that a reload has disproved count far less: some servers answer a lost race so
                again = again and patience.allows_doubt(max(len(self.in_doubt), unknowns // 10))
            if again:
                logger.debug("Commit attempt %d on %s failed: %s", failures, self.name, type(failure).__name__)
                if unknown:
                    patience.await_status(len(self.in_doubt) - 1)
                elif refusals:
                    patience.await_change_of_mind(refusals)
                else:
                    patience.back_off(failures, any(attempt.catches_up for attempt in attempts))
            # Even a clear refusal is checked: a proxy may have sent the request twice.
            states = self._reload(patience)
            if landed := self._find_landed(states):
                return landed
            self._settle(states, None if unknown or sent.left_traces(states) else sent, failure)
            if not again:
                raise self._gave_up(failure, failures)

    def _hand_over(self, attempts: Sequence[Attempt], result: R) -> Round[R]:
        for attempt in attempts:
            require_able(attempt.base, attempt.updates)
            key_ledger.keep_ledger(attempt)
        sent = Round.of(attempts, result)
        self.in_doubt.append(sent)
        for table, attempt in zip(self.tables, attempts, strict=True):
            table.hand_over(attempt)
        return sent

    def _send(self, sent: Round[R]) -> list[TableState]:
        commits = [
            TableCommit(part.attempt.base, part.requirements, part.attempt.updates) for part in sent.parts.values()
        ]
        states = self.backend.commit_together(commits) if len(commits) > 1 else [self.backend.commit(*commits[0])]
        after = dict(zip(sent.parts, states, strict=True))
        return [after.get(index, attempt.base) for index, attempt in enumerate(sent.attempts)]

    def _load(self) -> list[TableState]:
        return [table.handle.load() for table in self.tables]

    def _reload(self, patience: Patience) -> list[TableState]:
        for checks in range(patience.status_checks):
            try:
                return self._load()
            except (CatalogError, StorageError):
                patience.await_status(checks)
        return self._load()

    def _find_landed(self, states: Sequence[TableState]) -> tuple[Sequence[Attempt], Together[R]] | None:
        if (landed := next((sent for sent in self.in_doubt if sent.has_landed(states)), None)) is None:
            return None
        # It may have landed between two of the loads. If not, the server has broken its promise.
        if landed.missing_from(states) and (missing := landed.missing_from(states := self._load())):
            raise CommitUnknown(
                f"Catalog {self.backend.name!r} applied only a part of the commit to {self.name}, so its transactions "
                f"are not atomic: {' and '.join(missing)} did not change. No file was deleted. Undo the run in the "
                "other tables, and run it again."
            )
        return landed.attempts, Together(states, landed.result)

    def _settle(self, states: Sequence[TableState], refused: Round[R] | None, failure: Exception | None = None) -> None:
        """Forget the attempts that have surely failed. Going on after one that may be hidden could repeat it."""
        self.in_doubt = [sent for sent in self.in_doubt if sent is not refused and not sent.cannot_land(states)]
        if any(sent.may_be_hidden(states) for sent in self.in_doubt):
            raise self._unknown(failure or "its snapshot may have been expired")

    def _clean_up(self, winner: Sequence[Attempt] | None) -> None:
        """Once one attempt has landed no other can, since each requires the branch to be where it no longer is."""
        for index, table in enumerate(self.tables):
            table.clean_up(winner[index] if winner else None)

    def _gave_up(self, failure: Exception, failures: int) -> Exception:
        if isinstance(failure, CommitUnknown) or not isinstance(failure, IcebergError):
            if not self.in_doubt:
                return CatalogError(f"The commit to {self.name} failed, and nothing was changed. Try again.")
            return self._unknown(failure)
        if isinstance(failure, Busy) or not isinstance(failure, CommitConflict):
            return failure
        return CommitConflict(
            f"Other writers changed {self.name} during each of {failures} attempts, and nothing was written. "
            "Try again, or raise the table's commit.retry.num-retries and commit.retry.total-timeout-ms."
        )

    def _unknown(self, cause: Exception | str) -> CommitUnknown:
        return CommitUnknown(
            f"It is not known whether the commit to {self.name} happened "
            f"({redact(cause, self.backend.properties)}). No file was deleted. "
            "Retry with the same Run, which writes only if it did not; without a Run, look at the table's history."
        )
