"""Real dbt on our tables. PyIceberg judges what it wrote."""

from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

from tests.support import duckdb_query, pyiceberg_rows, pyiceberg_table, rows, snippets

ORDERS = "{{ source('raw', 'orders') }}"
MORE = [{"id": 4, "region": "south", "amount": 40}]


@pytest.fixture
def stored(catalog):
    return lambda name: rows(pyiceberg_rows(catalog.table(f"marts.{name}")))


@pytest.fixture
def summaries(catalog):
    return lambda name: [snapshot.summary for snapshot in pyiceberg_table(catalog.table(f"marts.{name}")).snapshots()]


def test_the_manuals_project(project, catalog, orders, stored, summaries):
    project.model("everything", "select * from {{ ref('latest') }}")
    project.dbt("run")
    assert stored("revenue") == [("north", 30), ("south", 30)] and "WARNING" not in project.log
    (summary,) = summaries("revenue")
    tags = [summary[f"orchestrate.{key}"] for key in ("orchestrator", "run-id", "job", "step")]
    assert tags == ["dbt", project.invocation_id, "shop", "revenue"]
    assert [field.name for field in pyiceberg_table(catalog.table("marts.revenue")).spec().fields] == ["region"]

    orders.delete("id = 1")
    assert pyiceberg_table(orders).current_snapshot().summary["total-delete-files"] == "1"
    orders.upsert([{"id": 3, "region": "south", "amount": 33}], on=["id"])
    project.dbt("run")
    assert stored("revenue") == rows(duckdb_query(catalog.table("marts.revenue"))) == [("north", 20), ("south", 33)]
    assert len(summaries("revenue")) == 2
    assert stored("latest") == stored("everything") == [(1, 10), (2, 20), (3, 33)]


def test_threads_share_one_snapshot_while_the_source_changes(project, orders, stored):
    project.write(
        "models/writer.py",
        "from iceberg_orchestrate import load_catalog\n"
        "def model(dbt, session):\n"
        f"    load_catalog().table('raw.orders').append({MORE})\n"
        "    return dbt.source('raw', 'orders')\n",
    )
    project.write("models/marts/in_python.py", "def model(dbt, session):\n    return dbt.ref('writer').select('id')\n")
    for number in range(6):
        project.model(f"early_{number}", f"select a.id from {ORDERS} a join {ORDERS} b using (id)")
        project.model(f"late_{number}", f"-- {{{{ ref('writer') }}}}\nselect id from {ORDERS}")
    # This one has a cursor before it names its source.
    project.write("models/more.yml", "sources: [{name: more, config: {meta: {plugin: iceberg, iceberg: "
                  "{table: raw.orders, columns: [id]}}}, tables: [{name: ids}]}]")  # fmt: skip
    project.model("other", "-- {{ ref('writer') }} {% do run_query('select 1') %}\nfrom {{ source('more', 'ids') }}")
    project.dbt("run", "--threads", "8")
    assert orders.scan().count() == 4
    for name in ["in_python", "other", *(f"{when}_{number}" for when in ("early", "late") for number in range(6))]:
        assert stored(name) == [1, 2, 3], name


def test_a_filter_skips_files_and_a_missing_file_fails(project, catalog, orders, stored):
    (south,) = orders.scan("region = 'south'").plan_files()
    Path(south.path.removeprefix("file://")).unlink()
    project.model("north", f"select id from {ORDERS} where region = 'north'")
    failures = project.dbt("run", "--select", "north", "revenue", fails=True)
    assert stored("north") == [1, 2]
    assert list(failures) == ["revenue"] and "MissingFile" in failures["revenue"]
    assert catalog.list_tables("marts") == ["marts.north"]


def test_source_options(project, catalog, orders, stored):
    catalog.create_table("more.nanos", [{"name": "id", "type": "timestamptz_ns"}], format_version=3)
    first = orders.scan().snapshot_id
    orders.append(MORE, branch="staging")
    orders.delete("id = 1")
    project.write(
        "models/more.yml",
        f"""
sources:
  - name: more
    config: {{meta: {{plugin: iceberg}}}}
    tables:
      - {{name: old, config: {{meta: {{iceberg: {{table: raw.orders, snapshot_id: "{first}"}}}}}}}}
      - {{name: staged, config: {{meta: {{iceberg: {{table: raw.orders, branch: staging}}}}}}}}
      - {{name: copied, config: {{meta: {{materialization: table, iceberg: {{table: raw.orders}}}}}}}}
      - {{name: absent}}
      - {{name: nanos}}
""",
    )
    for name in ("old", "staged", "copied", "absent", "nanos"):
        project.model(name, f"select id from {{{{ source('more', '{name}') }}}}")
    failures = project.dbt("run", fails=True)
    assert (stored("old"), stored("staged"), stored("copied")) == ([1, 2, 3], [1, 2, 3, 4], [2, 3])
    assert sorted(failures) == ["absent", "nanos"]
    assert "NoSuchTable" in failures["absent"] and "meta.iceberg.columns" in failures["nanos"]


def test_views_of_an_earlier_command_show_the_tables_as_they_are_now(project, catalog, orders, stored):
    project.write("models/staged.sql", f"select id from {ORDERS}")
    project.model("both", "select id from {{ ref('staged') }} union all select id from {{ ref('latest') }}")
    project.model("gone", "select 1 as id", mode="append")
    project.write("models/tests.yml", "models: [{name: latest, columns: [{name: id, data_tests: [unique]}]}]")
    project.dbt("build")
    orders.append(MORE)
    catalog.table("marts.latest").delete("id < 3")
    catalog.drop_table("marts.gone")
    project.dbt("run", "--select", "both")
    assert stored("both") == [1, 2, 3, 3, 4]


def test_two_commands_in_one_process_have_their_own_snapshots(project, stored, summaries):
    script = (
        "from dbt.cli.main import dbtRunner\n"
        "from iceberg_orchestrate import load_catalog\n"
        "for _ in range(2):\n"
        "    assert dbtRunner().invoke(['run', '--no-version-check']).success\n"
        f"    load_catalog().table('raw.orders').append({MORE})\n"
    )
    assert project.call("python", "-c", script) == 0, project.log
    assert stored("revenue") == [("north", 30), ("south", 70)]
    assert len({summary["orchestrate.run-id"] for summary in summaries("revenue")}) == 2


def test_a_retry_under_the_orchestrators_id_doubles_nothing(project, orders, stored, summaries):
    (command,) = snippets("docs/dbt.md", "sh")
    variable, _, *arguments = command.split()
    run = dict([variable.split("=")])
    project.model("log", f"select id from {ORDERS}", mode="append")
    project.model("report", "select error('not yet') from {{ ref('log') }}, {{ ref('revenue') }}")
    assert list(project.dbt(*arguments, fails=True, **run)) == ["report"]

    orders.append(MORE)
    project.model("report", "select (select count(*) from {{ ref('log') }}) n, sum(total) t from {{ ref('revenue') }}")
    project.dbt(*arguments, **run)
    assert "marts.log: skipped" in project.log
    assert stored("log") == [1, 2, 3] and stored("report") == [(3, 60)]
    assert [summary["orchestrate.run-id"] for summary in summaries("log")] == ["nightly-2026-03-02"]

    project.dbt(*arguments, **run, ICEBERG_ORCHESTRATE_GENERATION="1")
    assert stored("log") == [1, 2, 3] and stored("report") == [(3, 100)]
    assert '`meta.iceberg.on_rerun: "append"`' in project.log

    project.dbt("run")
    assert stored("log") == [1, 1, 2, 2, 3, 3, 4] and stored("report") == [(7, 100)]


def test_empty_models_and_a_real_row_of_nulls(project, orders, stored):
    project.model("never", f"select id from {ORDERS} where false")
    project.model("nulls", "select null::int as a, null::text as b")
    project.model("log", f"select id from {ORDERS}", mode="append")
    project.model("idle", f"select id from {ORDERS} where false", mode="append")
    project.dbt("run")
    assert stored("never") == stored("idle") == [] and stored("nulls") == [(None, None)]
    orders.delete("id > 0")
    project.dbt("run")
    assert stored("revenue") == [] and stored("log") == [1, 2, 3] and len(stored("latest")) == 3


def test_commands_that_do_not_compute_the_rows_write_nothing(project, stored, summaries):
    project.model("log", f"select id from {ORDERS}", mode="append")
    project.dbt("run")
    (project.folder / "state").mkdir()
    (project.folder / "target" / "manifest.json").rename(project.folder / "state" / "manifest.json")
    project.dbt("compile")
    project.dbt("run", "--empty", "--full-refresh")
    assert "marts.revenue is left as it is" in project.log
    project.dbt("run", "--sample", "3 days")
    project.replace("profiles.yml", "schema: marts", "schema: cloned")
    project.model("log", f"select id from {ORDERS}", mode="append", table="marts.log")
    project.dbt("clone", "--state", "state")
    assert stored("log") == [1, 2, 3] and len(summaries("log")) == len(summaries("revenue")) == 1


def test_an_empty_run_does_not_empty_a_later_one(project, stored):
    project.model("log", f"select id from {ORDERS}", mode="append")
    project.model(
        "report", "select (select count(*) from {{ ref('log') }}) as n, count(*) as m from {{ ref('latest') }}"
    )
    project.dbt("run", "--empty")  # before there is any table
    project.dbt("run")
    project.dbt("run", "--empty")
    project.dbt("run", "--select", "report")
    assert stored("report") == [(3, 3)]


def test_values_arrive_exactly(project, catalog):
    values = {
        f"{10**37 + 1}::hugeint": Decimal(10**37 + 1),
        f"{2**63 - 1}::bigint": 2**63 - 1,
        "1.10::decimal(9, 2)": Decimal("1.10"),
        "date '2026-03-02'": date(2026, 3, 2),
        "timestamptz '2026-03-02 01:02:03.000004+02'": datetime(2026, 3, 1, 23, 2, 3, 4, UTC),
        "[{'a': 9007199254740993::hugeint}]": [{"a": Decimal(9007199254740993)}],
        "'é'::enum('é', 'b')": "é",
        f"'{UUID(int=7)}'::uuid": str(UUID(int=7)),
    }
    project.model("kinds", "select " + ", ".join(f"{sql} as c{number}" for number, sql in enumerate(values)))
    project.dbt("run", "--select", "kinds", TZ="Asia/Kolkata")
    assert rows(pyiceberg_rows(catalog.table("marts.kinds"))) == [tuple(values.values())]


def test_changed_columns_and_full_refresh(project, stored):
    options = {
        "strict": {},
        "evolving": {"evolve_schema": True, "mode": "append"},
        "replaced": {"replace_schema": True},
        "keyed": {"on": ["id"], "evolve_schema": True},
        "versions": {"on": ["id"], "order_by": "seq", "history": True, "evolve_schema": True},
        "part": {"mode": "append", "where": "id > 0", "evolve_schema": True},
    }

    def define(columns):
        for name, given in options.items():
            project.model(name, f"select {columns}" + ", id as seq" * (name == "versions"), **given)
        project.model("protected", "select 1 as id", "full_refresh=false", mode="append")

    define("1 as id, 'a' as old")
    project.dbt("run")
    define("2 as id, 'b' as new")
    failures = project.dbt("run", fails=True)
    assert list(failures) == ["strict"] and "`meta.iceberg.evolve_schema: true`" in failures["strict"]
    assert stored("strict") == [(1, "a")] and stored("replaced") == [(2, "b")]
    assert stored("evolving") == stored("keyed") == [(1, "a", None), (2, None, "b")]
    project.model("reader", "from {{ ref('strict') }}")
    project.dbt("run", "--select", "reader")
    assert stored("reader") == [(1, "a")]

    project.dbt("run", "--full-refresh")
    assert stored("strict") == stored("evolving") == stored("keyed") == [(2, "b")]
    assert stored("versions") == [(2, "b", 2, 2, None)] and stored("part") == [(2, None, "b")]
    assert stored("protected") == [1, 1, 1]


def test_options_in_yaml_with_descriptions_and_a_branch(project, catalog, stored):
    project.write("models/marts/keyed.sql", "select {{ var('id') }} as id")
    project.write(
        "models/keyed.yml",
        """
models:
  - name: keyed
    description: Some ids
    columns: [{name: id, description: The id}]
    config:
      persist_docs: {relation: true, columns: true}
      meta:
        iceberg:
          on: [id]
""",
    )
    project.model("draft", "select {{ var('id') }} as id", branch="staging", mode="append")
    project.model("reader", "from {{ ref('draft') }}")
    for number in (1, 1, 2):
        project.dbt("run", "--vars", f"id: {number}")
    assert stored("keyed") == [1, 2] and stored("reader") == [1, 1, 2]
    assert catalog.table("marts.draft").scan().count() == 0


def test_refusals_name_the_next_step_and_write_nothing(project, catalog):
    project.write("models/external.sql", "{{ config(materialized='external', plugin='iceberg') }} select 1 as id")
    project.model("incremental", "select 1 as id", "materialized='incremental'")
    project.model("misspelt", "select 1 as id", mdoe="append")
    project.model("misplaced", "select 1 as id", "unique_key='id'")
    project.model("repeated", "select 1 as id union all select 1", on=["id"])
    project.model("endless", "select 'infinity'::date as day")
    failures = project.dbt("run", "--exclude", "revenue", "latest", fails=True)
    expected = {
        "external": ("UnsupportedFeature", "materialized='table'"),
        "incremental": ("UnsupportedFeature", "set mode in meta.iceberg"),
        "misspelt": ("InvalidArgument", "Did you mean 'mode'?"),
        "misplaced": ("InvalidArgument", "under meta.iceberg"),
        "repeated": ("InvalidRows", "meta.iceberg.order_by"),
        "endless": ("SchemaMismatch", "Replace it with NULL"),
    }
    assert failures.keys() == expected.keys()
    for name, parts in expected.items():
        assert all(part in failures[name] for part in parts), failures[name]
    assert catalog.list_namespaces() == ["raw"]


def test_a_misspelt_key_in_the_profile_does_not_lead_to_the_default_catalog(project, catalog):
    project.replace("profiles.yml", "catalog: default", "catalgo: lake")
    assert project.call("dbt", "run", "--no-version-check") != 0
    assert "Did you mean 'catalog'?" in project.log
    assert catalog.list_namespaces() == ["raw"]
