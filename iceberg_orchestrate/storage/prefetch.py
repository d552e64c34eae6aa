"""A remote file of which some ranges are kept in memory."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import Any

_GAP_BYTES = 64 << 10  # cheaper to fetch than to ask twice


class Prefetched(io.RawIOBase):
    """Unlike Arrow's own pre-buffering, it serves every reader of the file, so a second look costs no request."""

    def __init__(self, source: Any) -> None:
        self._source, self._position = source, 0
        self._held: list[tuple[int, memoryview]] = []

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Keep these (start, end) ranges in place of the last ones. Neighbours are fetched in one request."""
        spans: list[list[int]] = []
        for start, end in sorted(ranges):
            if spans and start - spans[-1][1] <= _GAP_BYTES:
                spans[-1][1] = max(end, spans[-1][1])
            else:
                spans.append([start, end])
        self._held = []
        self._held += [(start, self._request(start, end - start)) for start, end in spans]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self._position = self._source.seek(offset, whence)
        else:
            self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def read(self, size: int = -1) -> Any:
        start = self._position
        found = (
            held[start - first : start - first + size]
            for first, held in self._held
            if first <= start < start + size <= first + len(held)
        )
        data = next(found, None) or self._request(start, size)
        self._position += len(data)
        return data

    def _request(self, start: int, size: int) -> memoryview:
        self._source.seek(start)
        return memoryview(self._source.read(size))
