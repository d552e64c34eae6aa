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
    """Commit all Iceberg outputs of a multi-asset or an op as one, and only if all their audits pass.

    Put it below `@multi_asset` or `@op`. The outputs are held back until the function has ended. The catalog has to
    support `Catalog.transaction`.

    Args:
        function: A plain function or generator.

    Raises:
        InvalidArgument: It is put above `@multi_asset`, or the function is async.

    Example:
        >>> import dagster as dg
        >>> from iceberg_orchestrate.dagster import published_together
        >>> @dg.multi_asset(outs={"head": dg.AssetOut(), "lines": dg.AssetOut()})
        ... @published_together
        ... def order():
        ...     return [{"order_id": 1}], [{"order_id": 1, "item": "tea"}]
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
