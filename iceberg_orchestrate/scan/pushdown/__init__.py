"""Rows as a lazy source of Polars or DuckDB, whose filters and columns narrow what is read."""
