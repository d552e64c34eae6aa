"""Our storage in the shape of PyIceberg's FileIO, as far as its catalogs use one: for whole metadata files.

So the bridge has one set of storage settings, and PyIceberg does not fetch a file again that it has seen.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..storage.cache import Cache
from ..storage.files import Storage
from ..storage.locations import is_written_once

_CACHE: Cache[bytes] = Cache(16 << 20)


class StorageIO:
    def __init__(self, properties: Mapping[str, Any]) -> None:
        self.properties = properties
        self._storage = storage_for(properties)

    def new_input(self, location: str) -> _File:
        return _File(location, self._storage)

    new_output = new_input

    def delete(self, location: str | _File) -> None:
        self._storage.delete(location if isinstance(location, str) else location.location)


def storage_for(properties: Mapping[str, Any]) -> Storage:
    """PyIceberg also keeps objects among its properties."""
    return Storage({key: value for key, value in properties.items() if isinstance(value, str)})


@dataclass(frozen=True)
class _File:
    location: str
    storage: Storage

    def exists(self) -> bool:
        return self.storage.exists(self.location)

    def open(self, seekable: bool = True) -> io.BytesIO:
        return io.BytesIO(_CACHE.get(self.location) or self._remember(self.storage.read(self.location)))

    @contextlib.contextmanager
    def create(self, overwrite: bool = False) -> Iterator[io.BytesIO]:
        """Every name that PyIceberg writes has a new UUID, so there is nothing to overwrite."""
        yield (buffer := io.BytesIO())
        self.storage.write(self.location, buffer.getvalue())
        self._remember(buffer.getvalue())

    def _remember(self, data: bytes) -> bytes:
        if is_written_once(self.location):
            _CACHE.put(self.location, data, len(data))
        return data
