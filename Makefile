PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Each suite gets a process of its own, since Spark and Ray change the one that starts them. Two run at a time. The long
# ones start first, so that both cores stay busy to the end, and a light one runs beside Airflow's deployment.
# The fault tests in processes/ use both cores and much memory, and so run alone.
ENGINE_SUITES := $(sort $(dir $(wildcard tests/engines/*/test_*.py)))
LONG_SUITES := $(addprefix tests/engines/,airflow_tests/ catalogs/ dagster_tests/ spark/ install/)
SHORT_SUITES := $(filter-out $(LONG_SUITES) tests/engines/processes/,$(ENGINE_SUITES))
# These need no engine, but would take `make test` past five minutes.
SLOW_TESTS := $(addprefix tests/core/,test_state_machine.py test_pruning_property.py test_memory.py) \
  $(addprefix tests/refresh/,test_property.py test_faults.py test_refresh.py) tests/pushdown/test_property.py \
  $(addprefix tests/dagster_tests/,test_new_files.py test_sql.py)

# Nothing that these targets start reports home or asks a cloud for its metadata.
export DAGSTER_DISABLE_TELEMETRY := 1
export AWS_EC2_METADATA_DISABLED := true
# Without bytecode, every process that the tests start compiles Dagster or Airflow anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-engines test-wide lint docs bench dagster airflow constraints clean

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
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder tests \
	  $(addprefix --ignore ,tests/engines tests/wide $(SLOW_TESTS))

test-engines: $(VENV)/dev-engines.installed
	set -e; for script in tests/engines/*/install.sh; do $$script; done
	tests/engines/two_at_a_time.sh $(BIN)/python $(LONG_SUITES) $(SHORT_SUITES)
	$(BIN)/python -m pytest -q --numprocesses=2 $(SLOW_TESTS) tests/engines/processes/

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

# Every page is read anew, so that no warning hides in a cache. A warning fails the build.
docs: $(VENV)/docs.installed
	rm -rf build/docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning --doctree-dir build/docs/.doctrees docs build/docs
	@echo "Open $(CURDIR)/build/docs/index.html"

bench: $(VENV)/dev-engines.installed
	tests/engines/spark/install.sh
	tests/engines/catalogs/install.sh
	benchmarks/install_dlt.sh
	$(BIN)/python -m benchmarks

airflow: $(VENV)/dev.installed
	$(BIN)/python -m examples.airflow_servers $(if $(PORT),--port $(PORT))

constraints: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --extra dev-wide --no-header --no-annotate \
	  --output-file constraints.txt pyproject.toml

clean:
	rm -rf .venv* .engines .demo .bench build/docs
