"""Input files as people save them, read into Arrow batches. See docs/files.md.

The reader is imported on first use, so that a DAG file or --help can have ReadOptions without Arrow.
"""

from typing import TYPE_CHECKING

from ..lazy import lazy_names
from .options import ReadOptions

if TYPE_CHECKING:
    from .reader import read_files
    from .sources import find_files

__all__ = ["ReadOptions", "find_files", "read_files"]

_MODULES = {"read_files": "reader", "find_files": "sources"}


__getattr__ = lazy_names(__name__, _MODULES)
