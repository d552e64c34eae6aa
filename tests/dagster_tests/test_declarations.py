"""No declaration is ignored: each is honoured, refused or, if it may be a mere note, reported."""

from decimal import Decimal

import dagster as dg
import pyarrow as pa
import pytest

from iceberg_orchestrate import ConfigurationError, InvalidArgument, SchemaMismatch, UnsafeOperation
from iceberg_orchestrate.dagster import IcebergIOManager, iceberg_step
from tests.dagster_tests.helpers import constant, ids, judged, metadata_of, resources, run, shared_instance, warnings_of
from tests.support import pyiceberg_table

SOURCE = dg.AssetSpec("source")


@pytest.fixture
def table(catalog):
    catalog.create_table("db.source", ids().schema).append(ids(1, 2))
    table = catalog.create_table("db.t", ids().schema)
    table.append(ids(0, 1))
    return table


def copy(metadata=None, given=None, **options):
    return dg.asset(name="t", metadata=metadata, ins={"source": dg.AssetIn(metadata=given)}, **options)(
        lambda source: source
    )


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"mode": "append"}, [0, 1, 1, 2]),
        ({"write_disposition": "append"}, [0, 1, 1, 2]),
        ({"upsert_options": {"join_cols": ["id"]}}, [0, 1, 2]),
        ({"mode": "nightly"}, [1, 2]),
    ],
)
def test_other_managers_keys_and_options_that_imply_a_mode_are_honoured(catalog, table, metadata, expected):
    run(SOURCE, copy(metadata))
    assert judged(catalog, "db.t") == expected


@pytest.mark.parametrize(
    ("asset", "message"),
    [
        (copy({"incremental": True, "write_mode": "append"}), "Put it on the input"),
        (copy(given={"write_mode": "append"}), "Move it to the asset"),
        (copy(tags={"write_mode": "append"}), "among the asset's tags"),
        (copy({"mode": "append", "write_mode": "overwrite"}), "contradicts"),
        (copy({"mode": "ignore"}), "has no equivalent"),
        (copy({"join_cols": ["id"]}), "Use 'upsert_options'"),
        (copy({"write_mode": "append", "upsert_options": {"join_cols": ["id"]}}), "metadata write_mode='upsert'"),
        (copy({"write_mode": "append", "schema_update_mode": "replace"}), "leave out the metadata schema_update_mode"),
        (constant(dg.Output(ids(5), metadata={"branch": "x"})), "cannot be given at run time"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(catalog, table, asset, message):
    with pytest.raises(InvalidArgument, match=message):
        run(SOURCE, asset)
    assert judged(catalog, "db.t") == [0, 1]


def test_an_incremental_input_that_another_manager_loads_never_becomes_an_overwrite(catalog, table):
    @dg.asset(io_manager_key="memory")
    def source():
        return ids(7)

    with pytest.raises(UnsafeOperation, match="'source' is declared incremental"):
        run(source, copy(given={"incremental": True}), resources=resources() | {"memory": dg.InMemoryIOManager()})
    assert judged(catalog, "db.t") == [0, 1]


def test_an_input_takes_a_filter_a_branch_or_a_snapshot_and_all_reads_are_lineage(catalog, table):
    source, other = catalog.table("db.source"), catalog.create_table("db.other", ids().schema)
    first, read = source.snapshot().id, other.append(ids(9)).snapshot_id
    source.append(ids(3))
    staged = source.append(ids(4), branch="x").snapshot_id
    choices = {
        "old": {"snapshot_id": str(first)},
        "few": {"where": "id > 2"},
        "new": {"branch": "x", "where": "id = 4"},
    }

    @dg.asset(ins={name: dg.AssetIn("source", metadata=choices[name]) for name in ["new"]})
    def t(context, new):
        return [new, iceberg_step(context).read("db.other").to_arrow()]

    assert metadata_of(run(SOURCE, t), "t")["iceberg/inputs"] == {"db.source": str(staged), "db.other": str(read)}
    assert str(read) in table.snapshot().summary["orchestrate.inputs"]
    for name, expected in {"old": [1, 2], "few": [3]}.items():
        run(SOURCE, copy(given=choices[name]))
        assert judged(catalog, "db.t") == expected


def test_two_assets_share_a_table_only_on_purpose(catalog):
    bronze, silver = (constant(ids(n), "orders", key_prefix=prefix) for n, prefix in enumerate(["bronze", "silver"]))
    run(bronze, silver, selection=[bronze])
    with pytest.raises(InvalidArgument, match="silver/orders and bronze/orders are both stored in the table db.orders"):
        run(bronze, silver, selection=[silver])
    run(bronze, constant(ids(1), "orders", key_prefix="silver", metadata={"schema": "silver"}))
    assert (judged(catalog, "db.orders"), judged(catalog, "silver.orders")) == ([0], [1])
    more = constant(ids(2), "more", metadata={"table": "orders", "write_mode": "append"})
    run(bronze, more, selection=[more])
    assert judged(catalog, "db.orders") == [0, 2]


def test_an_asset_does_not_overwrite_a_source_whose_name_leads_to_its_table(catalog, table):
    raw = dg.AssetSpec(["raw", "t"])
    clean = dg.asset(key=["clean", "t"], ins={"rows": dg.AssetIn(raw.key)})(lambda rows: rows.slice(1))
    with pytest.raises(InvalidArgument, match="clean/t and raw/t"):
        run(raw, clean)
    assert judged(catalog, "db.t") == [0, 1]


def test_a_graph_assets_ops_each_get_a_table_and_one_may_be_incremental(catalog, table):
    @dg.op(ins={"source": dg.In(metadata={"incremental": True})})
    def gather(source):
        return source

    @dg.op
    def count(rows):
        return pa.table({"rows": [len(rows)]})

    @dg.graph_asset
    def total(source):
        return count(gather(source))

    run(SOURCE, total)
    catalog.table("db.source").append(ids(3))
    run(SOURCE, total)
    assert (judged(catalog, "db.total"), judged(catalog, "db.total__gather")) == ([3], [1, 2, 3])
    appending = dg.graph_asset(name="total", metadata={"write_mode": "append"})(lambda source: count(gather(source)))
    with pytest.raises(InvalidArgument, match="has the rows of all earlier runs too"):
        run(SOURCE, appending)


def test_dagsters_column_schema_reaches_the_table_and_the_ui(catalog):
    def declared(about):
        key = dg.TableColumnConstraints(nullable=False, unique=True)
        columns = [dg.TableColumn("id", "int", about, key, {"pii": "no"}), dg.TableColumn("price", "decimal(9, 2)")]
        columns += [
            dg.TableColumn("day", "date"),
            dg.TableColumn("note"),
            dg.TableColumn("size", description="Untyped"),
        ]
        row = {"id": 2**40, "price": 3, "day": "Monday", "note": None, "size": 1.5}
        return constant([row], metadata={"dagster/column_schema": dg.TableSchema(columns)})

    result = run(declared("First"))
    assert "'day' is declared as date" in " ".join(warnings_of(shared_instance(), result))
    shown = metadata_of(run(declared("The order's number")), "t")
    schema = pyiceberg_table(catalog.table("db.t")).schema()
    assert [str(field.field_type) for field in schema.fields] == ["long", "decimal(9, 2)", "string", "string", "double"]
    assert (schema.identifier_field_names(), schema.fields[0].doc) == ({"id"}, "The order's number")
    assert judged(catalog, "db.t", "price") == [Decimal(3)]
    first = shown["dagster/column_schema"].columns[0]
    assert (first.description, first.constraints.nullable, first.tags) == ("The order's number", False, {"pii": "no"})


def test_errors_name_dagsters_settings_and_following_them_works(catalog, table):
    with pytest.raises(SchemaMismatch, match="the metadata schema_update_mode='update'") as failure:
        run(constant([{"name": "x"}]))
    assert [str(setting) for setting in failure.value.remedy.settings] == ["evolve_schema=True"]
    with pytest.raises(ConfigurationError, match="partition_spec_update_mode='update'"):
        run(constant(ids(1), metadata={"partition_by": ["id"]}))
    run(constant([{"name": "x"}], metadata={"schema_update_mode": "replace"}))
    assert judged(catalog, "db.t") == ["x"]


@pytest.mark.parametrize("mode", ["append", "upsert"])
def test_the_preview_has_this_runs_rows_in_their_types(catalog, mode):
    catalog.create_table("db.t", pa.schema({"id": pa.int64(), "v": pa.float64()})).append({"id": [*range(9)]})
    metadata = {"write_mode": mode} | ({"upsert_options": {"join_cols": ["id"]}} if mode == "upsert" else {})
    manager = IcebergIOManager(namespace="db", preview_rows=2)
    data = [{"id": 8, "v": 0.5}, {"id": 2**60, "v": float("nan")}, {"id": 10, "v": None}]
    result = run(constant(data, metadata=metadata), resources={"io_manager": manager})
    preview = result.asset_materializations_for_node("t")[0].metadata["preview"]
    assert [record.data for record in preview.records] == [{"id": 8, "v": 0.5}, {"id": str(2**60), "v": "nan"}]
    assert [column.type for column in preview.schema.columns] == ["long", "double"]
