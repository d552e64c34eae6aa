"""A multi-asset whose outputs are committed as one."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import dagster as dg

from ..errors import InvalidArgument
from .internals import TOGETHER, Execution

F = TypeVar("F", bound=Callable[..., Any])


def published_together(function: F) -> F:
    """Put it below `@multi_asset` or `@op`: all Iceberg outputs are one commit, made only if all their audits pass.

    Dagster stores each output as it is yielded. So the outputs are held back until the function has ended.
    """
    if (
        not inspect.isfunction(function)
        or inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
    ):
        raise InvalidArgument("published_together takes a plain function. Put it below @multi_asset, not above it.")

    @functools.wraps(function)
    def yielding(*arguments: Any, **options: Any) -> Iterator[Any]:
        yield from _held(function(*arguments, **options))

    @functools.wraps(function)
    def returning(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        if inspect.isgenerator(result):
            return (event for event in _held(result))
        if execution := Execution.current():
            execution.hold_returned(result)
        return result

    wrapper = yielding if inspect.isgeneratorfunction(function) else returning
    setattr(wrapper, TOGETHER, True)
    return cast(F, wrapper)


def _held(events: Iterable[Any]) -> list[Any]:
    events, execution = list(events), Execution.current()
    for event in events if execution else ():
        if execution and isinstance(event, dg.Output | dg.MaterializeResult):
            execution.hold(event)
    return events
