"""The standard properties that say where files go and what they hold."""

import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.table.locations import load_location_provider

from iceberg_orchestrate import ConfigurationError
from iceberg_orchestrate.spec.arrow_versions import ARROW
from iceberg_orchestrate.storage.locations import local_path
from tests.support import NOW, duckdb_connection, duckdb_query, files_on_disk, needs_arrow, pyiceberg_rows, rows

NESTED = pa.table(
    {
        "id": range(300),
        "word": ["same"] * 300,
        "who": [{"ssn": f"s{n}", "age": n} for n in range(300)],
        "tags": [[f"t{n}"] for n in range(300)],
    }
)
BLOOM = "write.parquet.bloom-filter-enabled.column."


def written(catalog, properties, data=NESTED, **options):
    table = catalog.create_table("db.t", data.schema, properties=properties, **options)
    table.append(data)
    return table


def only_path(table):
    (task,) = table.scan().plan_files()
    return local_path(task.path)


def chunks(table):
    group = pq.read_metadata(only_path(table)).row_group(0)
    return {chunk.path_in_schema: chunk for chunk in map(group.column, range(group.num_columns))}


@pytest.mark.parametrize("by_partition", [True, False])
def test_data_and_delete_files_are_spread_as_pyiceberg_spreads_them(catalog, by_partition):
    properties = {"write.object-storage.enabled": True, "write.object-storage.partitioned-paths": by_partition}
    table = written(
        catalog, properties | {"write.delete.mode": "merge-on-read"}, partition_by=["word"], format_version=3
    )
    table.delete("id = 1")
    (task,) = table.scan().plan_files()
    (vector,) = (f"file://{path}" for path in files_on_disk(table, ".puffin"))
    judge = load_location_provider(table.location, dict(table.properties))
    for path, folder in ((task.path, "word=same/" * by_partition), (vector, "")):
        assert path == judge.new_data_location(folder + path[path.rindex("00000-0-") :])
    assert duckdb_query(table).num_rows == 299


def test_orphan_removal_leaves_the_neighbours_in_a_shared_data_path(catalog, tmp_path):
    properties = {"write.object-storage.enabled": True, "write.data.path": f"file://{tmp_path}/shared"}
    table, neighbour = written(catalog, properties), catalog.create_table("db.u", NESTED.schema, properties=properties)
    neighbour.append(NESTED)
    assert re.fullmatch(r".*/shared/([01]{4}/){3}[01]{8}/db/u/[^/]+", only_path(neighbour))
    table.overwrite(NESTED[:1])
    table.expire_snapshots(NOW)
    table.remove_orphan_files(NOW, allow_recent=True)
    assert {str(path) for path in tmp_path.rglob("*.parquet")} == {only_path(table), only_path(neighbour)}


@needs_arrow(24, "bloom filters")
def test_bloom_filters_outlive_compaction_and_keep_to_their_size(catalog):
    properties = {BLOOM + name: name != "word" for name in ("id", "word", "who.ssn", "tags.element", "gone")}
    properties |= {"write.parquet.bloom-filter-max-bytes": 4096, "write.parquet.bloom-filter-ndv.column.id": 10**6}
    table = written(catalog, properties)
    table.append(NESTED)
    table.compact(min_input_files=2)
    query = "SELECT path_in_schema, bloom_filter_length FROM parquet_metadata(?) WHERE bloom_filter_offset > 0"
    sizes = dict(duckdb_connection().execute(query, [only_path(table)]).fetchall())
    assert set(sizes) == {"id", "who, ssn", "tags, list, element"}
    assert max(sizes.values()) < 4096 + 64  # with its header
    probe = "SELECT bloom_filter_excludes FROM parquet_bloom_probe(?, 'id', ?::BIGINT)"
    assert [duckdb_connection().execute(probe, [only_path(table), n]).fetchone()[0] for n in (7, 777)] == [False, True]
    (unmet,) = [finding for finding in table.health().findings if finding.kind == "ignored_property"]
    assert "column.gone names no column" in unmet.message
    table.set_properties({"write.parquet.bloom-filter-fpp.column.id": "1%"})
    with pytest.raises(ConfigurationError, match="fpp.column.id is '1%'"):
        table.append(NESTED)


def test_a_bloom_filter_that_arrow_cannot_write_is_reported(catalog, caplog):
    table = written(catalog, {BLOOM + "id": True})
    reports = (caplog.text, " ".join(finding.message for finding in table.health().findings))
    assert ["needs pyarrow 24" in report for report in reports] == [ARROW < 24] * 2


def test_statistics_and_dictionaries_by_column(catalog):
    properties = {f"write.parquet.stats-enabled.column.{name}": False for name in ("who.ssn", "tags.element")}
    properties |= {f"write.parquet.dict-encoding-enabled.column.{n}": n == "id" for n in ("id", "word", "tags.element")}
    table = written(catalog, {})
    assert [path for path, chunk in chunks(table).items() if chunk.has_dictionary_page] == ["word", "tags.list.element"]
    catalog.drop_table(table.name)
    table = written(catalog, properties)
    assert [path for path, chunk in chunks(table).items() if chunk.is_stats_set] == ["id", "word", "who.age"]
    assert [path for path, chunk in chunks(table).items() if chunk.has_dictionary_page] == ["id"]
    assert table.inspect.files()["readable_metrics"][0]["who.ssn"]["lower_bound"].as_py() is None
    assert (
        rows(table.scan("who.ssn = 's7'"), "id")
        == rows(pyiceberg_rows(table, row_filter="who.ssn = 's7'"), "id")
        == [7]
    )
    table.overwrite(NESTED[:1])  # so few rows get a dictionary only where a property asks for one
    assert [path for path, chunk in chunks(table).items() if chunk.has_dictionary_page] == ["id"]


@needs_arrow(23, "a limit on the rows of a page")
def test_the_page_row_limit(catalog):
    table = written(catalog, {"write.parquet.compression-codec": "uncompressed"}, NESTED.select(["id"]))
    one_page = chunks(table)["id"].total_uncompressed_size
    table.set_properties({"write.parquet.page-row-limit": 10})
    table.overwrite(NESTED.select(["id"]))
    assert chunks(table)["id"].total_uncompressed_size > one_page + 29 * 10  # a header for each further page


def test_column_properties_stay_with_their_column(catalog):
    kinds = ("write.metadata.metrics", "write.parquet.stats-enabled", "write.parquet.dict-encoding-enabled")

    def about(*names):
        return {f"{kind}.column.{n}": "none" if "metrics" in kind else "false" for kind in kinds for n in names}

    def kept():
        return {key: value for key, value in table.properties.items() if ".column." in key}

    table = written(catalog, about("id", "who.ssn", "tags.element"))
    table.rename_column("who", "person")
    assert kept() == about("id", "person.ssn", "tags.element")
    table.drop_column("tags")
    assert kept() == about("id", "person.ssn")
    table.overwrite({"id": ["now text"]}, replace_schema=True)
    assert kept() == about("id")


def test_health_names_what_is_ignored_and_finds_fault_only_where_it_matters(catalog, caplog):
    usual = {"write.distribution-mode": "hash", "write.upsert.enabled": "true", "write.delete.mode": "merge-on-read"}
    usual |= {"read.split.target-size": "1000000", "write.spark.fanout.enabled": "true"}
    table = written(catalog, usual | {"write.format.default": "PARQUET", "owner": "me", "gc.enabled": "true"})
    health = table.health()
    assert (health.healthy, health.to_json()["ignored_properties"], caplog.text) == (True, sorted(usual), "")
    table.set_properties({"write.location-provider.impl": "com.acme.Layout"})
    table.append(NESTED)
    table.append(NESTED)
    (finding,) = table.health().findings
    assert "write.location-provider.impl" in finding.message and caplog.text.count(finding.message) == 1


@pytest.mark.parametrize("name", ["idd", "flag", "point"])
def test_a_bloom_filter_that_no_column_can_have_is_a_finding(catalog, name):
    schema = pa.schema({"id": pa.int64(), "flag": pa.bool_(), "point": pa.struct({"x": pa.int64()})})
    key = f"write.parquet.bloom-filter-enabled.column.{name}"
    findings = catalog.create_table("db.asked", schema, properties={key: True}).health().findings
    assert f"{key} names no column" in findings[0].message
