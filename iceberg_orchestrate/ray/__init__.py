"""Compaction, writing and reading on Ray's workers. Only the driver commits."""

from ..errors import import_extra

import_extra("ray", "ray")

from ..engines.ray_compaction import ray_executor  # noqa: E402
from ..engines.ray_datasets import on_workers, read_dataset  # noqa: E402

__all__ = ["on_workers", "ray_executor", "read_dataset"]
