"""Metadata tables, with the column names and types that Spark gives them."""
