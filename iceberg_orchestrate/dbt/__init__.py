"""A dbt-duckdb plugin: Iceberg tables as sources, and models as snapshots. A profile names this module."""

from .plugin import Plugin

__all__ = ["Plugin"]
