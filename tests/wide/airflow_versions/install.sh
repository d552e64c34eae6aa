#!/bin/sh
# Run it from the project's root.
exec tests/engines/airflow_tests/environments.sh 2.10.3 2.11.2 3.0.0 3.1.8 3.2.1
