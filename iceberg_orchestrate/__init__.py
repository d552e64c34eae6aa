"""Exactly-once Apache Iceberg tables for Dagster and Airflow."""
