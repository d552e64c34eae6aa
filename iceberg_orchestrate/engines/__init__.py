"""Polars, DuckDB, pandas, Spark and Ray: rows in their forms, and rows that their workers write."""
