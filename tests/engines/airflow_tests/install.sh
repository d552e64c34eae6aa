#!/bin/sh
# Builds .engines/airflow2: Airflow 2.11 with this checkout. Run it from the project's root.
#
# To renew the pins:
#   uv pip compile --no-header --no-annotate -o tests/engines/airflow_tests/constraints.txt \
#     tests/engines/airflow_tests/requirements.txt pyproject.toml
set -eu
here=tests/engines/airflow_tests
target=.engines/airflow2
wanted=$(cat pyproject.toml $here/requirements.txt $here/constraints.txt | cksum)
[ "$(cat $target/installed 2>/dev/null)" = "$wanted" ] && exit 0

[ -x $target/bin/python ] || .venv/bin/python -m venv $target
set -- --quiet --constraint $here/constraints.txt --requirement $here/requirements.txt --editable .
.venv/bin/uv pip install --python $target/bin/python "$@" || $target/bin/python -m pip install "$@"
echo "$wanted" > $target/installed
