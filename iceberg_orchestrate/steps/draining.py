"""Running a step whose host calls its function: not at all if it has written before, or batch after batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..consume.consumer import Batch, Polled
from .inputs import Followed
from .output import Output
from .result import StepResult
from .retries import with_earlier_batches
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
        results = step.earlier_results() or step.commit(list(zip(outputs, produce(step, {}), strict=True)))
        return None if all(result.is_idle for result in results) else results
    polls = {name: step.follow(name, source) for name, source in followed.items()}
    # Only up to here, or a source that never pauses would keep the step from ending.
    goals = {name: polled.head_position for name, polled in polls.items()}
    results = [step.unchanged(to) for to in outputs]
    if full_refresh and not any(polled.batch for polled in polls.values()):  # nothing is made from empty sources
        return step.commit([(to, []) for to in outputs])
    while any(polled.batch for polled in polls.values()):
        data = produce(step, {name: polled.batch for name, polled in polls.items()})
        results = step.commit(list(zip(outputs, data, strict=True)))
        if results[0].state is None or all(_has_reached(polls[name], goal) for name, goal in goals.items()):
            break
        step = Step(lambda: outputs)
        polls = {name: step.follow(name, source) for name, source in followed.items()}
    totals = [with_earlier_batches(to, [last]) for to, last in zip(outputs, results, strict=True)]
    return None if all(total.is_idle for total in totals) else totals


def _has_reached(polled: Polled, goal: tuple[int, int]) -> bool:
    return polled.batch is None or polled.batch._end.position >= goal
