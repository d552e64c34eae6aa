PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Each gets a process of its own, since Spark and Ray change the one that starts them.
# The fault tests in processes/ start no server, and so can use both cores.
ENGINE_SUITES := $(sort $(dir $(wildcard tests/engines/*/test_*.py)))

# Nothing that these targets start reports home or asks a cloud for its metadata.
export DAGSTER_DISABLE_TELEMETRY := 1
export AWS_EC2_METADATA_DISABLED := true
# Without bytecode, every process that the tests start compiles Dagster or Airflow anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-engines test-wide lint bench dagster airflow constraints clean

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

# uv is only there for speed. Where it cannot reach an index that pip is set up for, pip does the same job.
$(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[$*]' \
	  || $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

demo: $(VENV)/dev.installed
	$(BIN)/python -m examples.demo

dagster: export ICEBERG_ORCHESTRATE_HOME := $(CURDIR)/.demo
dagster: export DAGSTER_HOME := $(CURDIR)/.demo/dagster
dagster: $(VENV)/dev.installed
	mkdir -p "$$DAGSTER_HOME"
	cp examples/dagster_project/dagster.yaml "$$DAGSTER_HOME"
	$(BIN)/dagster dev --host 127.0.0.1 --port $(or $(PORT),3000) --module-name examples.dagster_project.definitions

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest -q -n 2 --dist loadfile tests --ignore tests/engines --ignore tests/wide

test-engines: $(VENV)/dev-engines.installed
	set -e; for script in tests/engines/*/install.sh; do $$script; done
	set -e; for suite in $(ENGINE_SUITES); do \
	  $(BIN)/python -m pytest -q $$([ $$suite != tests/engines/processes/ ] || echo --numprocesses=2) $$suite; done

# What does not fit the time of .ci/run. SUITES=tests/wide/trino/ runs one suite.
test-wide: SUITES ?= $(sort $(dir $(wildcard tests/wide/*/test_*.py)))
test-wide: $(VENV)/dev-wide.installed
	set -e; for suite in $(SUITES); do \
	  [ ! -x $${suite}install.sh ] || $${suite}install.sh; $(BIN)/python -m pytest -q $$suite; done

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/dev-engines.installed
	tests/engines/spark/install.sh
	tests/engines/catalogs/install.sh
	$(BIN)/python -m benchmarks

airflow: $(VENV)/dev.installed
	$(BIN)/python -m examples.airflow_servers $(if $(PORT),--port $(PORT))

constraints: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --extra dev-wide --no-header --no-annotate \
	  --output-file constraints.txt pyproject.toml

clean:
	rm -rf .venv* .engines .demo .bench
