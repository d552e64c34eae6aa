"""Queries over tables. sqlglot finds the tables of a query, and DuckDB runs its text as it was written."""
