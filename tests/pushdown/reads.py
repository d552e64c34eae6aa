"""Counting the bytes that are read from data files."""

import contextlib
import io
from unittest import mock

from iceberg_orchestrate.storage.files import Storage
from iceberg_orchestrate.storage.locations import local_path


class _Counted(io.FileIO):
    def __init__(self, location, sizes):
        super().__init__(local_path(location))
        self.sizes = sizes

    def read(self, size=-1):
        data = super().read(size)
        self.sizes.append(len(data))
        return data


def with_bytes_read(work):
    """The result of `work`, and the bytes that it read. The files are read by ranges, as on object storage."""
    sizes = []
    with mock.patch.object(Storage, "open_input", lambda _, path, __: contextlib.closing(_Counted(path, sizes))):
        return work(), sum(sizes)
