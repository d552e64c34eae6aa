#!/bin/sh
# Builds .engines/airflow-VERSION for each version that is named: that Airflow, with this checkout.
# Run it from the project's root.
#
# pins/VERSION.txt has the versions that AWS MWAA installs or, for an Airflow that it does not offer, those of the
# days of its release. DuckDB, the tests' judge, is the exception. To write one from a list of constraints:
#   echo apache-airflow==VERSION | uv pip compile --no-header --no-annotate --constraint LIST_WITHOUT_DUCKDB \
#     - tests/engines/airflow_tests/requirements.txt pyproject.toml -o tests/engines/airflow_tests/pins/VERSION.txt
set -eu

install() {
  .venv/bin/uv pip install --python "$target/bin/python" "$@" || "$target/bin/python" -m pip install "$@"
}

for version; do
  pins=tests/engines/airflow_tests/pins/$version.txt
  target=.engines/airflow-$version
  wanted=$(cat pyproject.toml "$pins" | cksum)
  [ "$(cat "$target/installed" 2>/dev/null)" != "$wanted" ] || continue
  [ -x "$target/bin/python" ] || .venv/bin/python -m venv "$target"
  # In one call, so that it fails if one of our requirements refuses a pin.
  install --quiet --requirement "$pins" --editable '.[airflow]'
  echo "$wanted" > "$target/installed"
done
