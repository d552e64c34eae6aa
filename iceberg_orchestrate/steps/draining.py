"""Running a step whose host calls its function: not at all if it has written before, or batch after batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..consume.consumer import Batch, Polled
from ..run import GENERATION
from ..write.results import result_of
from .inputs import Followed
from .output import Output
from .result import StepResult
from .retries import tries_of
from .step import Step

# Gets the step and each followed input's batch, and gives each output's data.
Produce = Callable[[Step, Mapping[str, Batch | None]], Sequence[Any]]


def run_step(
    outputs: Sequence[Output], produce: Produce, followed: Mapping[str, Followed], full_refresh: bool = False
) -> list[StepResult] | None:
    """Reports all that the run has written, in earlier tries too. None if nothing was new, then or now."""
    step = Step(lambda: outputs, full_refresh=full_refresh)
    if not followed:
        # Asked first, so that a retry neither calls the function nor misses files that have been archived since.
        return step.earlier_results() or step.commit(list(zip(outputs, produce(step, {}), strict=True)))
    polls = {name: step.follow(name, source) for name, source in followed.items()}
    # Only up to here, or a source that never pauses would keep the step from ending.
    goals = {name: polled.head_position for name, polled in polls.items()}
    results, has_written = [step.unchanged(to) for to in outputs], False
    if full_refresh and not any(polled.batch for polled in polls.values()):  # nothing is made from empty sources
        return step.commit([(to, []) for to in outputs])
    while any(polled.batch for polled in polls.values()):
        data = produce(step, {name: polled.batch for name, polled in polls.items()})
        results, has_written = step.commit(list(zip(outputs, data, strict=True))), True
        if results[0].state is None or all(_has_reached(polls[name], goal) for name, goal in goals.items()):
            break
        step = Step(lambda: outputs)
        polls = {name: step.follow(name, source) for name, source in followed.items()}
    totals = [_with_earlier_batches(to, last, has_written) for to, last in zip(outputs, results, strict=True)]
    return totals if has_written or any(total.snapshots for total in totals) else None


def _has_reached(polled: Polled, goal: tuple[int, int]) -> bool:
    return polled.batch is None or polled.batch._end.position >= goal


def _with_earlier_batches(to: Output, last: StepResult, has_written: bool) -> StepResult:
    generation = str(to.run and to.run.generation)
    own = [snapshot for snapshot in tries_of(to, last.state) if snapshot.summary.get(GENERATION) == generation]
    return replace(last, result=result_of(own, own[0], skipped=not has_written), snapshots=tuple(own)) if own else last
