"""Input files as people save them, read into Arrow batches. See docs/files.md.

The reader is imported on first use, so that a DAG file or --help can have ReadOptions without Arrow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .options import ReadOptions

if TYPE_CHECKING:
    from .reader import read_files
    from .sources import find_files

__all__ = ["ReadOptions", "find_files", "read_files"]

_MODULES = {"read_files": "reader", "find_files": "sources"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
