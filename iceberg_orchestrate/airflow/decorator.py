"""`@task.iceberg`: a task whose return value is written to a table."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .base import STEP_ARGUMENT
from .compat import AIRFLOW_VERSION, DecoratedOperator, task_decorator_factory
from .write import IcebergWriteOperator


class IcebergDecoratedOperator(DecoratedOperator, IcebergWriteOperator):  # type: ignore[misc]
    custom_operator_name = "@task.iceberg"
    template_fields: Sequence[str] = tuple(
        name for name in IcebergWriteOperator.template_fields if not name.startswith(("source", "read_", "sql"))
    )
    template_ext: Sequence[str] = ()  # an argument that ends in .sql is only a name
    if AIRFLOW_VERSION == (3, 0):
        xcom_push = None  # its DecoratedOperator reads this after the task's work, and does nothing with it

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Sequence[Any],
        op_kwargs: Mapping[str, Any],
        **kwargs: Any,
    ) -> None:
        # Airflow checks the call's arguments now, and these come later.
        if (consumes := kwargs.get("consumes")) is not None:
            op_kwargs = {**op_kwargs, "batches" if isinstance(consumes, list | tuple) else "batch": None}
        if STEP_ARGUMENT in inspect.signature(python_callable).parameters:
            op_kwargs = {**op_kwargs, STEP_ARGUMENT: None}
        call = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=call, **call, **kwargs)  # type: ignore[arg-type]


def iceberg_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """`@task.iceberg`, a task whose return value is written to a table. Its XCom is the outcome, not the rows.

    Args:
        python_callable: A function that returns or yields the rows.
        **kwargs: The arguments of `IcebergWriteOperator`, such as `table` and `mode`.
    """
    return task_decorator_factory(
        python_callable=python_callable,
        multiple_outputs=kwargs.pop("multiple_outputs", False),
        decorated_operator_class=IcebergDecoratedOperator,
        **kwargs,
    )
