"""fsspec file systems, configured by Iceberg's usual properties."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import fsspec

from ..errors import ConfigurationError, import_extra
from .locations import Location


def open_filesystem(location: Location, properties: Mapping[str, str]) -> tuple[Any, str]:
    """The file system for a location that is not local, and the location's path in it."""
    options: dict[str, Any] = {}
    if location.scheme == "s3":
        import_extra("s3fs", "s3")
        options = {
            "key": properties.get("s3.access-key-id"),
            "secret": properties.get("s3.secret-access-key"),
            "token": properties.get("s3.session-token"),
            "endpoint_url": properties.get("s3.endpoint"),
            "client_kwargs": {"region_name": properties.get("s3.region")},
            "use_listings_cache": False,
        }
    try:
        return fsspec.filesystem(location.scheme, **options), location.authority + location.path
    except (ValueError, ImportError) as error:
        raise ConfigurationError(f"No file system handles {location.scheme}:// here: {error}") from None
