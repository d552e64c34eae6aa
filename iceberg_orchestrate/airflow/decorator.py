"""`@task.iceberg`: a task whose return value is written to a table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .compat import DecoratedOperator, task_decorator_factory
from .write import IcebergWriteOperator


class IcebergDecoratedOperator(DecoratedOperator, IcebergWriteOperator):  # type: ignore[misc]
    custom_operator_name = "@task.iceberg"
    template_fields: Sequence[str] = tuple(
        name for name in IcebergWriteOperator.template_fields if not name.startswith(("source", "read_", "sql"))
    )
    template_ext: Sequence[str] = ()  # an argument that ends in .sql is only a name

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Sequence[Any],
        op_kwargs: Mapping[str, Any],
        **kwargs: Any,
    ) -> None:
        if kwargs.get("consumes") is not None:  # Airflow checks the call's arguments now, and the batch comes later
            op_kwargs = {**op_kwargs, "batch": None}
        call = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=call, **call, **kwargs)  # type: ignore[arg-type]


def iceberg_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """It takes the arguments of IcebergWriteOperator. The XCom is the write's outcome, not the rows."""
    return task_decorator_factory(
        python_callable=python_callable,
        multiple_outputs=kwargs.pop("multiple_outputs", False),
        decorated_operator_class=IcebergDecoratedOperator,
        **kwargs,
    )
