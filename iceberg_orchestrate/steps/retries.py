"""What a step did on an earlier try."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import orjson

from ..catalog.abilities import require_history
from ..commit.attempt import Attempt
from ..commit.checkpoints import carries_checkpoint, is_feeds_key
from ..commit.loop import commit
from ..commit.replay import Replayer
from ..commit.rerun import generations_of, require_history_since_first_attempt
from ..commit.restage import Restaging, is_stuck_on, restaging
from ..commit.snapshots import write_base
from ..errors import UnsafeOperation
from ..run import GENERATION, WRITE_KEY, WRITE_MODE
from ..spec.history import ancestry
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..storage.state import TableState
from ..write.results import WriteResult, result_of, total_of
from ..write.unit_of_work import UnitOfWork
from .output import Output
from .result import StepResult


def history_of(to: Output, state: TableState | None) -> list[Snapshot]:
    """The snapshots that a write to the output would build on, newest first."""
    return list(ancestry(state.metadata, write_base(state.metadata, to.branch))) if state else []


def history_for(to: Output, feature: str, instead: str) -> list[Snapshot]:
    """The same, for a guard that would let wrong rows pass if it saw only the current snapshot."""
    if state := to.load():
        require_history(state, feature, instead)
    return history_of(to, state)


def tries_of(to: Output, state: TableState | None) -> list[Snapshot]:
    key = to.run and to.run.write_key
    return [snapshot for snapshot in history_of(to, state) if key and snapshot.summary.get(WRITE_KEY) == key]


def has_backlog(to: Output, state: TableState | None) -> bool:
    """Whether an earlier try ended between two commits of a feed."""
    newest = [item for snapshot in tries_of(to, state)[:1] for item in snapshot.summary.items()]
    return any((orjson.loads(text).get("value") or {}).get("more") for key, text in newest if is_feeds_key(key))


def with_earlier_batches(to: Output, results: Sequence[StepResult]) -> StepResult:
    """All that the run has written, batch after batch, in earlier tries too. `results` are this try's."""
    last, generation = results[-1], str(to.run and to.run.generation)
    has_written = not all(each.is_idle or each.result.skipped for each in results)
    own = [snapshot for snapshot in tries_of(to, last.state) if snapshot.summary.get(GENERATION) == generation]
    figures = {name: sum(each.figures.get(name, 0) for each in results) for one in results for name in one.figures}
    total = result_of(own, own[0], skipped=not has_written) if own else total_of([each.result for each in results])
    return replace(
        last,
        result=total,
        snapshots=tuple(own),
        figures=figures,
        is_idle=not own and all(each.is_idle for each in results),
    )


def done_before(outputs: Sequence[Output], states: Sequence[TableState | None]) -> list[WriteResult] | None:
    """The earlier results, if every output has one. If only some do, the commit says so."""
    appends, results = any(to.chosen.appends for to in outputs), []
    for to, state in zip(outputs, states, strict=True):
        # What a step has read can decide its mode, and that is not known yet.
        modes = [s.summary.get(WRITE_MODE) for s in tries_of(to, state) if to.action is None and carries_checkpoint(s)]
        work = UnitOfWork((modes and modes[0]) or to.chosen.mode, to.branch, to.run, to.on_rerun, appends=appends)
        if state is None or (result := work.done_before(state)) is None:
            return None
        results.append(result)
    return results


def outputs_to_retake(outputs: Sequence[Output], is_retry: bool) -> set[tuple[str, str]]:
    """For a later attempt of a step whose outputs are committed one by one: those that it must not skip.

    Nothing shows that the earlier attempt got through them all, so a retry skips none. A deliberate re-run writes
    again anyway, and its appends may be skipped only if all its outputs are appends that are there.
    """
    states = [to.load() for to in outputs]
    tries = list(map(tries_of, outputs, states))
    all_skip = all(tries) and all(to.chosen.appends and to.on_rerun == "skip" for to in outputs)
    for to, state, own in zip(outputs, states, tries, strict=True):
        if is_retry and state and to.run and not own and not to.chosen.replaces_all:
            for oldest in history_of(to, state)[-1:]:
                require_history_since_first_attempt(state, oldest, to.run)

    def is_retaken(to: Output, own: Sequence[Snapshot]) -> bool:
        if to.run and any(str(to.run.generation) in generations_of(snapshot) for snapshot in own):
            return True
        return bool(own) and to.chosen.appends and to.on_rerun == "skip" and not all_skip

    return {to.address for to, own in zip(outputs, tries, strict=True) if is_retaken(to, own)}


def without_earlier_tries(to: Output, state: TableState | None) -> TableState | None:
    """Before a re-run reads its own state: its staged tries go, checkpoints and all, so that it redoes their work."""

    def operation(attempt: Attempt) -> None:
        again = _restaging(to, attempt.metadata)
        if again and not again.after:  # batch after batch goes on top, so it cannot come before another step
            again.begin(attempt, to.branch, Replayer())

    if state and _restaging(to, state.metadata):
        state = commit(to.handle, operation).state
    if state and to.run and to.branch != MAIN and is_stuck_on(state.metadata, to.branch, to.run):
        raise UnsafeOperation(
            f"An earlier try of this step is staged on {to.branch!r} of {state.name} with its checkpoint, among other "
            "steps of its run, so it cannot be replaced alone. Drop the branch, and run all its steps again."
        )
    return state


def without_staged_checkpoints(to: Output, state: TableState | None) -> TableState | None:
    """Other staged tries are replaced by the write itself, in its own commit."""
    is_staged = to.branch != MAIN and any(map(carries_checkpoint, tries_of(to, state)))
    return without_earlier_tries(to, state) if is_staged else state


def require_no_restaging(to: Output, state: TableState | None) -> None:
    if state and _restaging(to, state.metadata):
        raise UnsafeOperation(
            f"This step reads {state.name}, where its own earlier try is staged below later steps of its run. "
            f"Drop the branch {to.branch!r}, and run all its steps again."
        )


def _restaging(to: Output, metadata: TableMetadata) -> Restaging | None:
    if to.run is None or to.branch == MAIN:
        return None
    return restaging(metadata, to.branch, to.run, replaces=True, consumes=True)
