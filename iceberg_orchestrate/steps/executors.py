"""The one option by which an orchestrator chooses where compaction runs."""

from __future__ import annotations

from ..errors import import_extra, require_choice
from ..maintenance.compaction import Executor

EXECUTORS = ("local", "ray")


def executor_named(name: str) -> Executor | None:
    """The value for `executor=` of `Table.compact`, `Table.maintain` and `Catalog.maintain`."""
    require_choice("executor", name, EXECUTORS)
    if name == "local":
        return None
    import_extra("ray", "ray")
    from ..engines.ray_compaction import ray_executor

    return ray_executor
