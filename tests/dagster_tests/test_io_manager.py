import json
import subprocess
import sys

import dagster as dg
import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from iceberg_orchestrate import ConfigurationError, InvalidArgument, NoSuchSnapshot, NoSuchTable, Scan, SchemaMismatch
from iceberg_orchestrate.dagster import IcebergCatalogResource, IcebergIOManager
from tests.dagster_tests.helpers import QUIET, constant, ids, judged, metadata_of, resources, run, version_of
from tests.support import NOW, pyiceberg_catalog, snapshots_of

PEOPLE = pa.table({"id": [1, 2, 3], "name": ["a", None, "c"]})
FORMS = [pa.Table, pa.RecordBatchReader, pd.DataFrame, pl.DataFrame, pl.LazyFrame, duckdb.DuckDBPyRelation, Scan]


def test_each_form_is_loaded_by_annotation_and_stored(catalog):
    def copy_as(number, form):
        def copy(people):
            assert isinstance(people, form)
            return people

        copy.__annotations__ = {"people": form}
        return dg.asset(name=f"copy_{number}")(copy)

    run(constant(PEOPLE, "people"), *(copy_as(*each) for each in enumerate(FORMS)))

    for number in range(len(FORMS)):
        assert judged(catalog, f"db.copy_{number}") == [(1, "a"), (2, None), (3, "c")]


def test_lazy_inputs_can_be_queried(catalog):
    @dg.asset(ins={"other": dg.AssetIn("labels")})
    def joined(people: duckdb.DuckDBPyRelation, other: duckdb.DuckDBPyRelation):
        return duckdb.sql("SELECT id FROM people JOIN other USING (id) WHERE id > (SELECT min(id) FROM people)")

    @dg.asset
    def filtered(people: pl.LazyFrame):
        assert people.head(2).filter(pl.col("id") > 1).collect()["id"].to_list() == [2]
        assert people.filter(pl.col("id") > 1).head(1).collect()["id"].to_list() == [2]
        assert people.select(pl.len()).collect().item() == 3
        return people.filter(pl.col("id") != 1).select("name")

    run(constant(PEOPLE, "people"), constant(ids(1, 3), "labels"), joined, filtered)

    assert judged(catalog, "db.joined") == [3]
    assert judged(catalog, "db.filtered") == ["c", None]


def test_tables_are_named_as_dagster_iceberg_names_them(catalog):
    @dg.multi_asset(outs={"left": dg.AssetOut(key_prefix=["x", "sales"]), "right": dg.AssetOut()})
    def both():
        return ids(1), ids(2)

    others = [constant(ids(3), "a", metadata={"schema": "raw"}), constant(ids(4), "b", metadata={"table": "n.s.c"})]
    run(both, *others, resources={"io_manager": IcebergIOManager()})

    assert catalog.list_tables() == ["n.s.c", "public.right", "raw.a", "sales.left"]


def test_ops_with_dynamic_outputs_each_read_their_own_rows(catalog):
    @dg.op(out=dg.DynamicOut())
    def split():
        for number in (1, 2):
            yield dg.DynamicOutput(ids(number), str(number))

    @dg.op(out={"tens": dg.Out(metadata={"schema": "ops"})})
    def times_ten(part: pl.DataFrame):
        return part * 10

    @dg.op(out={"total": dg.Out()})
    def gather(parts: list[pa.Table]):
        return pa.concat_tables(parts)

    @dg.job(resource_defs=resources())
    def job():
        gather(split().map(times_ten).collect())

    job.execute_in_process(QUIET)

    assert judged(catalog, "db.total") == [10, 20]


def test_an_external_table_is_a_source(catalog):
    @dg.asset(ins={"people": dg.AssetIn(metadata={"columns": ["id"]})})
    def copy(people):
        return people

    source = dg.AssetSpec("people", metadata={"schema": "raw"})
    with pytest.raises(NoSuchTable, match="raw.people.*Materialize its asset first"):
        run(source, copy)
    catalog.create_namespace("raw")
    pyiceberg_catalog(catalog).create_table("raw.people", PEOPLE.schema).append(PEOPLE)

    run(source, copy)

    assert judged(catalog, "db.copy") == [1, 2, 3]


def test_write_modes_and_their_run_time_overrides(catalog):
    upsert = {"write_mode": "upsert", "upsert_options": {"join_cols": ["id"]}}
    run(constant(PEOPLE))
    run(constant([{"id": 4, "name": "d"}], metadata={"write_mode": "append"}))
    run(constant([{"id": 2, "name": "b"}, {"id": 5, "name": "e"}], metadata=upsert))

    @dg.asset(name="t", metadata=upsert)
    def update_only(context):
        context.add_output_metadata({"upsert_options": {"when_not_matched_insert_all": False}})
        return [{"id": 1, "name": "A"}, {"id": 9, "name": "no"}]

    @dg.asset(name="t")
    def appending(context):
        context.add_asset_metadata({"write_mode": "append"})
        return [{"id": 6, "name": "f"}]

    run(update_only)
    run(appending)
    assert judged(catalog, "db.t") == list(enumerate("Abcdef", 1))
    run(constant(PEOPLE.slice(0, 1)))
    assert judged(catalog, "db.t") == [(1, "a")]


def test_declarations_shape_a_table_and_follow_changes(catalog):
    declared = {"partition_by": ["bucket(4,id)"], "sort_by": "id desc", "table_properties": {"a": 1, "b": "x"}}
    run(constant(ids(1), metadata=declared))
    run(constant(ids(2), metadata=declared))
    table = catalog.load_table("db.t")
    assert (table.partition_by, table.sort_by, table.properties["a"]) == (["bucket(4, id)"], ["id desc"], "1")

    changed = {"partition_by": ["name"], "sort_by": ["id"], "table_properties": {"a": 2}}
    with pytest.raises(ConfigurationError, match="partition_spec_update_mode"):
        run(constant(ids(3), metadata={"partition_by": ["id"]}))
    with pytest.raises(SchemaMismatch, match="name"):
        run(constant(PEOPLE))
    assert judged(catalog, "db.t") == [2]

    run(constant(PEOPLE, metadata=changed | {"schema_update_mode": "update", "partition_spec_update_mode": "update"}))
    assert (table.partition_by, table.sort_by) == (["name"], ["id"])
    assert (table.properties["a"], table.properties["b"]) == ("2", "x")
    assert judged(catalog, "db.t") == [(1, "a"), (2, None), (3, "c")]


@pytest.mark.parametrize(
    ("metadata", "advice"),
    [
        ({"write_mode": "apend"}, "Did you mean 'append'"),
        ({"write_mod": "append"}, "Did you mean 'write_mode'"),
        ({"schema_update_mode": "updte"}, "Did you mean 'update'"),
        ({"write_mode": "upsert", "upsert_options": {"join_col": ["id"]}}, "Did you mean 'join_cols'"),
        ({"write_mode": "upsert"}, r"the metadata on=\['id'\]"),
        ({"table_properties": "a=b"}, "Give a dict"),
    ],
)
def test_a_mistake_in_metadata_says_what_to_do(catalog, metadata, advice):
    with pytest.raises(InvalidArgument, match=advice):
        run(constant(ids(1), metadata=metadata))
    assert catalog.list_tables() == []


def test_other_mistakes_say_what_to_do():
    @dg.asset
    def below(t: str):
        return t

    with pytest.raises(InvalidArgument, match="Annotate the input as"):
        run(constant(ids(1)), below)
    with pytest.raises(InvalidArgument, match="-> None"):
        run(constant(None))
    with pytest.raises(ConfigurationError, match="Did you mean 'branch'"):
        IcebergCatalogResource(brnch="pr")
    with pytest.raises(ConfigurationError, match=r"IcebergCatalogResource\(branch"):
        IcebergIOManager(branch="pr")


def test_a_materialization_describes_the_table(catalog):
    markup = "![x](image.png) <b>|" + "y" * 200
    result = run(constant(pa.table({"id": [1], "note": [markup]})), resources=resources(webserver_url="http://ui/"))

    table, shown = catalog.load_table("db.t"), metadata_of(result, "t")
    assert shown["iceberg/snapshot_id"] == version_of(result, "t") == str(table.snapshot().id)
    assert (shown["dagster/row_count"], shown["dagster/table_name"]) == (1, "default.db.t")
    assert shown["dagster/uri"] == table.location
    assert [(c.name, c.type) for c in shown["dagster/column_schema"].columns] == [("id", "long"), ("note", "string")]
    assert isinstance(shown["preview"], dg.TableMetadataValue)
    assert shown["preview"].records[0].data == {"id": 1, "note": markup[:99] + "…"}
    summary = table.snapshot().summary
    assert summary["orchestrate.run-id"] == summary["dagster-run-id"] == result.run_id
    assert summary["orchestrate.run-url"] == f"http://ui/runs/{result.run_id}"
    assert summary["orchestrate.write-key"] == f"dagster//{result.run_id}/t/"


def test_the_users_metadata_and_data_version_win():
    own = dg.Output(ids(1), metadata={"dagster/row_count": 7}, data_version=dg.DataVersion("mine"))
    result = run(constant(own), resources=resources(preview_rows=0))

    assert (metadata_of(result, "t")["dagster/row_count"], version_of(result, "t")) == (7, "mine")
    assert "preview" not in metadata_of(result, "t")


def test_a_write_that_changes_nothing_keeps_the_data_version(catalog):
    appending = {"write_mode": "append"}
    run(constant(ids(1), metadata=appending))
    before = run(constant(ids(2), metadata=appending))
    assert catalog.load_table("db.t").compact().changed

    assert version_of(run(constant(ids(), metadata=appending)), "t") == version_of(before, "t")


def meddled(action):
    @dg.asset(deps=["t"])
    def meddler() -> None:
        action()

    @dg.asset(deps=[meddler])
    def below(t: pa.Table):
        return t

    return meddler, below


def test_an_input_reads_what_its_upstream_wrote_in_this_run_or_else_the_head(catalog):
    table = catalog.table("db.t")
    meddler, below = meddled(lambda: table.overwrite(ids(9)))

    result = run(constant(ids(1)), meddler, below)

    first = str(snapshots_of(table)[0].id)
    assert judged(catalog, "db.below") == [1]
    assert metadata_of(result, "below")["iceberg/inputs"] == {"db.t": first}
    assert json.loads(catalog.table("db.below").snapshot().summary["orchestrate.inputs"]) == {"db.t": first}
    (loaded,) = (event for event in result.all_events if event.is_loaded_input)
    assert loaded.event_specific_data.metadata["iceberg/snapshot_id"].value == first

    run(constant(ids(1)), meddler, below, selection=[below])
    assert judged(catalog, "db.below") == [9]


def test_an_expired_upstream_snapshot_is_replaced_only_by_the_same_rows(catalog):
    table = catalog.create_table("db.t", ids().schema)
    table.append(ids(1))
    upstream = constant(ids(2), metadata={"write_mode": "append"})

    run(upstream, *meddled(lambda: (table.compact(), table.expire_snapshots(NOW))))
    assert judged(catalog, "db.below") == [1, 2]

    with pytest.raises(NoSuchSnapshot, match="Run the upstream step again"):
        run(upstream, *meddled(lambda: (table.append(ids(3)), table.expire_snapshots(NOW))))


def test_a_resource_branch_keeps_every_write_from_main(catalog):
    @dg.asset(metadata={"branch": "main", "table_properties": {"owner": "pr"}})
    def below(t: pa.Table, source: pa.Table):
        return pa.concat_tables([t, source])

    for name, number in (("t", 1), ("source", 2), ("below", 3)):
        catalog.create_table(f"db.{name}", ids().schema).append(ids(number))
    assets = constant(ids(10)), dg.AssetSpec("source"), below

    run(*assets, resources=resources(branch="pr-1"), selection=["t"])
    run(*assets, resources=resources(branch="pr-1"), selection=["below"])

    assert (judged(catalog, "db.t"), judged(catalog, "db.below")) == ([1], [3])
    assert sorted(catalog.table("db.below").scan(ref="pr-1").to_arrow()["id"].to_pylist()) == [2, 10]
    assert "owner" not in catalog.table("db.below").properties


def test_catalog_properties_may_come_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("LAKE_URI", f"sqlite:///{tmp_path}/lake.db")
    lake = IcebergCatalogResource(name="lake", properties={"uri": dg.EnvVar("LAKE_URI"), "warehouse": str(tmp_path)})

    @dg.asset(deps=["t"])
    def direct(iceberg: IcebergCatalogResource) -> None:
        assert judged(iceberg.load(), "public.t") == [1]

    run(constant(ids(1)), direct, resources={"io_manager": IcebergIOManager(catalog=lake), "iceberg": lake})

    assert (tmp_path / "lake.db").exists()


def test_it_can_be_called_with_built_contexts():
    manager = IcebergIOManager(namespace="db")
    output = dg.build_output_context(asset_key=dg.AssetKey("t"))

    manager.handle_output(output, ids(1))

    assert manager.load_input(dg.build_input_context(asset_key=dg.AssetKey("t"), upstream_output=output)) == ids(1)


def test_without_dagster_the_import_names_the_extra():
    script = "import sys; sys.modules['dagster'] = None; import iceberg_orchestrate.dagster"
    failure = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr

    assert "MissingExtra" in failure and "iceberg-orchestrate[dagster]" in failure
