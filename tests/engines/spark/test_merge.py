"""Spark's MERGE and UPDATE on one table, and ours on its twin. Both engines read both, and find the same rows."""

import pyarrow as pa
import pytest

from tests.engines.spark.judging import LINEAGE, MERGE_ON_READ, agreed, listed

SCHEMA = pa.schema({"id": pa.int64(), "lsn": pa.int64(), "part": pa.int64(), "note": pa.string()})
FEED = {"on": ["id"], "order_by": "lsn", "delete_when": "op = 'd'", "exclude": ["op"]}
INSERT = "INSERT (id, lsn, part, note) VALUES (s.id, s.lsn, s.part, s.note)"
SET = "UPDATE SET lsn = s.lsn, part = s.part, note = s.note"
LAYOUTS = pytest.mark.parametrize("layout", [(2, {}), (3, MERGE_ON_READ)], ids=["copy-on-write", "deletion vectors"])


def first_rows(**more):
    return [{"id": number, "lsn": 10, "part": number % 2, "note": "first", **more} for number in range(8)]


def events(*given):
    return [dict(zip((*SCHEMA.names, "op"), event, strict=True)) for event in given]


def values(rows):
    """For Spark, as the table s."""
    tuples = ", ".join(repr(tuple(row.values())).replace("None", "NULL") for row in rows)
    return f"VALUES {tuples} AS s({', '.join(rows[0])})"


def twins(lake, name, layout, schema=SCHEMA, **more):
    version, properties = layout
    names = (f"{name}_ours", f"{name}_theirs")
    tables = [
        lake.create_table(each, schema, ["part"], properties=properties, format_version=version) for each in names
    ]
    for table in tables:
        table.append(first_rows(**more))
    return tables


def same_rows(spark, ours, theirs):
    found = agreed(spark, ours)
    assert found == agreed(spark, theirs)
    return found


def delete_formats(table):
    return {file["file_format"] for file in table.inspect.files().to_pylist() if file["content"]}


@LAYOUTS
def test_a_feed_an_extract_and_an_update(spark, lake, name, layout):
    ours, theirs = twins(lake, name, layout)
    feed = events(
        *[(0, 12, 1, "moved", "u"), (0, 11, 0, "overtaken", "u"), (1, 9, 1, "late", "u"), (2, 10, 0, None, "u")],
        *[(3, 11, 1, None, "d"), (4, 9, 0, None, "d"), (5, 12, 1, "back", "c"), (5, 11, 1, None, "d")],
        *[(8, 1, 0, "new", "c"), (9, 2, 1, None, "d"), (9, 1, 1, "gone", "c")],
    )
    ours.merge(feed, **FEED)
    spark.sql(
        f"MERGE INTO {theirs.name} t USING (SELECT * FROM (SELECT *, row_number() OVER (PARTITION BY id ORDER BY lsn "
        f"DESC) AS n FROM {values(feed)}) WHERE n = 1) s ON t.id = s.id "
        f"WHEN MATCHED AND s.lsn >= t.lsn AND s.op = 'd' THEN DELETE WHEN MATCHED AND s.lsn >= t.lsn THEN {SET} "
        f"WHEN NOT MATCHED AND s.op <> 'd' THEN {INSERT}"
    )
    notes = {row["id"]: row["note"] for row in same_rows(spark, ours, theirs)}
    assert notes == dict.fromkeys([1, 4, 6, 7], "first") | {0: "moved", 2: None, 5: "back", 8: "new"}

    extract = [{"id": number, "lsn": 20, "part": 1, "note": "extract"} for number in (1, 4, 11)]
    ours.merge(extract, on=["id"], delete_missing="part = 1")
    spark.sql(
        f"MERGE INTO {theirs.name} t USING (SELECT * FROM {values(extract)}) s ON t.id = s.id WHEN MATCHED THEN {SET} "
        f"WHEN NOT MATCHED THEN {INSERT} WHEN NOT MATCHED BY SOURCE AND t.part = 1 THEN DELETE"
    )
    ours.update({"note": "set", "part": 2}, "note <> 'extract'")  # which a null does not pass
    spark.sql(f"UPDATE {theirs.name} SET note = 'set', part = 2 WHERE note <> 'extract'")
    notes = {row["id"]: row["note"] for row in same_rows(spark, ours, theirs)}
    assert notes == dict.fromkeys([1, 4, 11], "extract") | {2: None, 6: "set", 8: "set"}
    assert layout[1] or not delete_formats(ours)


@LAYOUTS
def test_a_history_of_type_2(spark, lake, name, layout):
    """Spark gets the batches in order, since its MERGE cannot place a late event. We get the later one first."""
    schema = pa.schema([*SCHEMA, ("valid_from", pa.int64()), ("valid_to", pa.int64())])
    ours, theirs = twins(lake, name, layout, schema, valid_from=10)
    batches = [
        events((0, 20, 0, "b", "u"), (1, 20, 1, None, "d"), (2, 20, 0, "first", "u"), (8, 20, 0, "new", "c")),
        events((0, 30, 1, "c", "u"), (1, 30, 1, "back", "c"), (8, 30, 0, None, "d"), (3, 30, 1, None, "u")),
    ]
    for batch in reversed(batches):
        ours.merge(batch, history=True, **FEED)
    for batch in batches:
        changed = (
            f"SELECT s.* FROM {values(batch)} LEFT ANTI JOIN {theirs.name} c ON c.id = s.id AND c.valid_to IS NULL "
            "AND s.op <> 'd' AND c.part <=> s.part AND c.note <=> s.note"
        )
        spark.sql(
            f"MERGE INTO {theirs.name} t USING (SELECT *, explode(array(true, false)) AS closes FROM ({changed})) s "
            "ON t.id = s.id AND s.closes AND t.valid_to IS NULL WHEN MATCHED THEN UPDATE SET valid_to = s.lsn "
            "WHEN NOT MATCHED AND NOT s.closes AND s.op <> 'd' THEN INSERT (id, lsn, part, note, valid_from, valid_to) "
            "VALUES (s.id, s.lsn, s.part, s.note, s.lsn, NULL)"
        )
    found = same_rows(spark, ours, theirs)
    assert (len(found), sum(row["valid_to"] is None for row in found)) == (13, 8)
    assert delete_formats(ours) == ({"PUFFIN"} if layout[1] else set())


def test_a_merge_on_sparks_position_deletes_and_its_companion_in_spark(spark, lake, name):
    table = lake.create_table(name, SCHEMA, properties=MERGE_ON_READ)
    table.append(first_rows())
    spark.sql(f"DELETE FROM {name} WHERE id IN (1, 2, 7)")
    assert delete_formats(table) == {"PARQUET"}
    table.merge(events((1, 5, 1, "again", "c"), (3, 11, 1, "ours", "u"), (4, 12, 0, None, "d")), **FEED)
    notes = sorted((row["id"], row["note"]) for row in agreed(spark, table))
    assert notes == [(0, "first"), (1, "again"), (3, "ours"), (5, "first"), (6, "first")]
    (companion,) = set(lake.list_tables(name.partition(".")[0])) - {name}
    assert agreed(spark, lake.table(companion), ["id", "lsn"]) == [{"id": 4, "lsn": 12}]


@pytest.mark.parametrize("properties", [{}, MERGE_ON_READ], ids=["copy-on-write", "deletion vectors"])
def test_updated_rows_keep_their_ids(spark, lake, name, properties):
    table = lake.create_table(name, SCHEMA, properties=properties, format_version=3)
    table.append(first_rows())
    before = {row["id"]: row["_row_id"] for row in listed(table.scan(columns=["id", "_row_id"]))}
    table.merge(events((1, 11, 1, "merged", "u"), (2, 11, 0, None, "d"), (8, 11, 0, "new", "c")), **FEED)
    table.update({"note": "set"}, "id = 3")
    found = {row["id"]: tuple(row[column] for column in LINEAGE) for row in agreed(spark, table, ["*", *LINEAGE])}
    new_id, sequence = found.pop(8)
    assert (new_id not in before.values(), sequence) == (True, 2)
    assert found == {key: (before[key], {1: 2, 3: 3}.get(key, 1)) for key in before if key != 2}
