"""Input files as people save them, read into Arrow batches. See docs/files.md."""

from iceberg_orchestrate.files.options import ReadOptions
from iceberg_orchestrate.files.reader import read_files
from iceberg_orchestrate.files.sources import find_files

__all__ = ["ReadOptions", "find_files", "read_files"]
