"""Merges, declared in metadata. tests/engines/hosts has what Dagster shares with the other hosts."""

import dagster as dg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidArgument
from iceberg_orchestrate.dagster import keys, settings
from iceberg_orchestrate.dagster.resources import IcebergCatalogResource
from iceberg_orchestrate.steps.actions import Merge
from iceberg_orchestrate.wording import in_the_words_of
from iceberg_orchestrate.write.merge.rules import Rules
from tests.dagster_tests.helpers import constant, judged, run

OPTIONS = {"order_by": "lsn", "delete_when": "op = 'd'", "exclude": ["op"]}
FEED = {"on": ["id"], **OPTIONS}
UPSERT = {"write_mode": "upsert", "upsert_options": {"join_cols": ["id"]}}


def action_of(declared, given=None):
    """Without a run, which takes far longer."""
    place, given = settings.Place.of(IcebergCatalogResource(), "db.t"), given or {}
    with in_the_words_of(keys.spelled):
        return settings.output(place, keys.output_settings(declared, given, {}), declared, given).chosen


def test_options_may_be_declared_or_given_at_run_time(catalog):
    first = [{"id": 1, "lsn": 5, "v": "a", "op": "c"}, {"id": 2, "lsn": 5, "v": "a", "op": "c"}]
    run(constant(first, metadata=FEED))
    later = [{"id": 1, "lsn": 4, "v": "old", "op": "u"}, {"id": 2, "lsn": 6, "op": "d"}]
    run(constant(dg.Output(later, metadata=FEED)))
    assert judged(catalog, "db.t") == [(1, 5, "a")]


@pytest.mark.parametrize(
    ("declared", "given"),
    [
        (FEED | {"write_mode": "merge"}, {}),
        (FEED | {"write_mode": "merge", "mode": "merge", "write_disposition": "merge"}, {}),
        (FEED | {"mode": "merge"}, {}),
        (UPSERT | OPTIONS, {}),
        (UPSERT | FEED, {}),
        ({"upsert_options": FEED}, {}),
        ({"upsert_options": {"join_cols": "id", **OPTIONS}}, {}),
        (FEED | {"order_by": "other"}, {"order_by": "lsn"}),
        ({"upsert_options": FEED | {"order_by": "other"}}, {"order_by": "lsn"}),
        (FEED | {"write_mode": "append"}, {"write_mode": "merge"}),
    ],
)
def test_each_spelling_gives_the_same_merge(declared, given):
    rules, expected = action_of(declared, given).rules, Rules.of(**FEED)
    assert (rules.on, rules.order_by, rules.exclude) == (expected.on, expected.order_by, expected.exclude)
    assert str(rules.delete_when) == str(expected.delete_when)


@pytest.mark.parametrize(
    ("declared", "given", "mode", "warning"),
    [
        ({"history": "some note", "delete_when": "it is a year old", "exclude": 3}, {}, "overwrite", "'delete_when'"),
        ({"history": "some note", "on": True}, {"track": 7}, "overwrite", None),
        ({"order_by": "id"}, {}, "overwrite", "give its key"),
        ({"history": True}, {}, "overwrite", "give its key"),
        ({"write_mode": "append", "on": "weekdays"}, {}, "append", "write_mode='merge'"),
        (FEED, {"write_mode": "overwrite"}, "overwrite", None),
        (UPSERT | {"history": "some note", "track": "sales"}, {}, "upsert", "taken as a note"),
        (UPSERT | {"ordered_by": "sales"}, {}, "upsert", "Did you mean 'order_by'"),
    ],
)
def test_notes_change_no_write(caplog, declared, given, mode, warning):
    action = action_of(declared, given)
    assert action.mode == mode and (not isinstance(action, Merge) or action.rules.is_upsert)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (OPTIONS, "give its key"),
        ({"delete_missing": True}, "give its key"),
        ({"history": True, "order_by": "day"}, "give its key"),
        (FEED | {"write_mode": "overwrite"}, "use write_mode='merge'"),
        ({"on": "id", "orderby": "lsn"}, "Did you mean 'order_by'"),
        ({"on": "id", "order_by": "lsn", "histroy": True}, "Did you mean 'history'"),
        ({"upsert_options": {"on": "id", "delete_mising": True}}, "Did you mean 'delete_missing'"),
        (FEED | {"history": "some note"}, "Give True or False"),
        (UPSERT | {"order_by": "lsn", "history": "true"}, "Give True or False"),
        (UPSERT | {"on": "other"}, "contradicts"),
        ({"on": "id", "history": True}, "as with the metadata order_by='updated_at'"),
        ({"on": "id", "track": "v"}, "Use the metadata history=True, or drop the metadata 'track'"),
    ],
)
def test_a_merge_that_would_not_be_the_one_meant_is_refused(declared, message):
    with pytest.raises(InvalidArgument, match=message):
        action_of(declared)


def mirror(form=pa.Table, given=None, **metadata):
    @dg.asset(
        name="t", ins={"source": dg.AssetIn(metadata={"incremental": "changelog", **(given or {})})}, metadata=metadata
    )
    def copy(source: form):
        return source

    return [dg.AssetSpec("source"), copy]


@pytest.fixture
def source(catalog):
    table = catalog.create_table("db.source", pa.schema({"id": pa.int64(), "n": pa.int64()}))
    table.append([{"id": 1, "n": 2**60 + 1}, {"id": 2, "n": None}, {"id": 3, "n": 3}])
    return table


@pytest.mark.parametrize("form", [pa.Table, pl.DataFrame, pl.LazyFrame, pd.DataFrame])
def test_a_changelog_with_a_key_mirrors_its_source(catalog, source, form):
    run(*mirror(form, on=["id"]))
    source.update({"n": 7}, "id = 2")
    source.delete("id >= 2")
    source.append([{"id": 2, "n": None}, {"id": 4, "n": 4}])
    source.update({"n": 2**60 + 3}, "id = 1")
    run(*mirror(form, on=["id"]))
    assert judged(catalog, "db.t") == [(1, 2**60 + 3), (2, None), (4, 4)]
    assert catalog.table("db.t").schema == source.schema


@pytest.mark.parametrize(
    ("assets", "message"),
    [(mirror(given={"on": ["id"]}), "Move it to the asset"), (mirror(on="id", delete_missing=True), "all others")],
)
def test_a_mirror_that_would_keep_or_lose_rows_is_refused(catalog, source, assets, message):
    with pytest.raises(InvalidArgument, match=message):
        run(*assets)
    assert catalog.list_tables() == ["db.source"]
