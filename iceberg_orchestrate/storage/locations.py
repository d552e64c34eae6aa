"""Locations as Iceberg writes them, and when two of them are the same file."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(//([^/]*))?(.*)", re.DOTALL)  # two letters, to spare C:\
_SAME_SCHEME = {"s3a": "s3", "s3n": "s3", "gcs": "gs", "abfss": "abfs", "wasbs": "wasb"}
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Location(NamedTuple):
    scheme: str
    authority: str
    path: str


def parse_location(location: str) -> Location:
    """Percent signs are part of a name: Java does not decode them, so neither do we."""
    match = _SCHEME.fullmatch(location)
    if match is None:
        return Location("file", "", os.path.abspath(location))
    scheme, authority, path = match[1].lower(), match[3] or "", match[4]
    if scheme == "file":  # file:/a, file:///a, file://localhost/a, and the relative file:a and file://a
        return Location("file", "", os.path.abspath(path if authority == "localhost" else authority + path))
    return Location(_SAME_SCHEME.get(scheme, scheme), authority, path)


def local_path(location: str) -> str | None:
    parsed = parse_location(location)
    return parsed.path if parsed.scheme == "file" else None


def absolute_location(location: str | os.PathLike[str]) -> str:
    """A location that means the same from any working directory, and to any engine."""
    text = os.path.expanduser(location) if isinstance(location, str) else str(location)
    path = local_path(text)
    return text.rstrip("/") if path is None else f"file://{path}"


def is_written_once(location: str) -> bool:
    """A name with a UUID is never used again. v3.metadata.json is, when its table is dropped and made anew."""
    return _UUID.search(location.rpartition("/")[2]) is not None
