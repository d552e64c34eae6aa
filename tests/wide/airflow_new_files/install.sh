#!/bin/sh
# Run it from the project's root.
exec tests/engines/airflow_tests/environments.sh 2.11.0 3.0.6
