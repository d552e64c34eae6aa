"""What hosts need to know of a catalog's settings, to keep its secrets out of their output."""

from __future__ import annotations

from collections.abc import Mapping

from .catalog import Catalog


def properties_of(catalog: Catalog) -> Mapping[str, str]:
    """With those from the environment and .pyiceberg.yaml. They hold secrets, so they are no public attribute."""
    return catalog._backend.properties
