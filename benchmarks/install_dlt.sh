#!/bin/sh
# Installs dlt for benchmarks/ingest.py, in an environment of its own. Run it from the project root.
set -eu

VENV=.engines/dlt
# With pandas, which dlt's manual recommends for speed, and the pyarrow that we are measured with.
set -- "dlt[sql_database,filesystem,pyiceberg]==1.31.0" connectorx==0.4.6 psycopg2-binary numpy pandas \
  "$(grep '^pyarrow==' constraints.txt)"
[ "$(cat "$VENV/installed" 2>/dev/null)" = "$*" ] && exit 0

rm -rf "$VENV"
.venv/bin/python -m venv "$VENV"
.venv/bin/uv pip install --quiet --python "$VENV/bin/python" "$@" || "$VENV/bin/python" -m pip install --quiet "$@"
echo "$*" >"$VENV/installed"
