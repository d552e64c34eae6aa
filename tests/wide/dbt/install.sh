#!/bin/sh
# Builds .engines/dbt: dbt beside this checkout. Run it from the project's root.
set -eu
target=.engines/dbt
wanted=$(cat pyproject.toml constraints.txt tests/wide/dbt/install.sh | cksum)
[ "$(cat $target/installed 2>/dev/null)" != "$wanted" ] || exit 0

[ -x $target/bin/python ] || .venv/bin/uv venv --quiet --python .venv/bin/python $target
# dbt has bounds of its own for many libraries, so only these two have the version that `make test` uses.
# dbt-core 1.12 needs a package whose build downloads a program from outside the package index.
.venv/bin/uv pip install --quiet --compile-bytecode --python $target/bin/python --editable '.[dbt]' \
  dbt-core==1.11.17 dbt-duckdb==1.12.0 $(grep -E '^(duckdb|pyarrow)==' constraints.txt)
echo "$wanted" > $target/installed
