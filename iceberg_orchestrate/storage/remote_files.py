"""An open file in an object store, which goes on under new credentials when those that opened it have ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractBufferedFile

# The names under which the files of fsspec, s3fs and gcsfs keep their file system.
_HOLDERS = ("fs", "s3", "gcsfs")


class RemoteFile:
    """`resolve` gives the path, and the file system with the credentials of this moment."""

    def __init__(self, resolve: Callable[[], tuple[Any, str]], mode: str, **options: Any) -> None:
        self._resolve = resolve
        self._filesystem, path = resolve()
        self._file = self._filesystem.open(path, mode, **options)
        self._is_buffered = isinstance(self._file, AbstractBufferedFile)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> RemoteFile:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, length: int = -1) -> Any:
        self._renew()
        return self._file.read(length)

    def write(self, data: Any) -> Any:
        if self._is_buffered and self._file.buffer.tell() + len(data) >= self._file.blocksize:  # this one is sent
            self._renew()
        return self._file.write(data)

    def flush(self) -> None:
        self._renew()
        self._file.flush()

    def close(self) -> None:
        if not self._file.closed:
            self._renew()
            self._file.close()

    def _renew(self) -> None:
        if not self._is_buffered or (filesystem := self._resolve()[0]) is self._filesystem:
            return
        for name in _HOLDERS:
            if getattr(self._file, name, None) is self._filesystem:
                setattr(self._file, name, filesystem)
        if hasattr(self._file, "container_client"):  # adlfs
            self._file.container_client = filesystem.service_client.get_container_client(self._file.container_name)
        self._filesystem = filesystem
