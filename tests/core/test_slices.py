"""What both orchestrators write through: windows of time, keys, and tables made on first use."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidArgument, InvalidRows, Run, UnknownColumn
from iceberg_orchestrate.steps.slices import Keys, Windows
from tests.steps import write
from tests.support import pyiceberg_rows, rows

NEW_YORK = ZoneInfo("America/New_York")


def local_day(*parts):
    start = datetime(*parts, tzinfo=NEW_YORK)
    return start, start + timedelta(days=1)


def overwriting(*parts, **options):
    return dict(table="db.t", mode="overwrite", slices=[parts], **options)


@pytest.mark.parametrize(("day", "hours"), [((2013, 3, 10), 23), ((2013, 3, 11), 24), ((2013, 11, 3), 25)])
def test_a_local_day_replaces_exactly_its_hours(catalog, day, hours):
    midnight = datetime(*day, tzinfo=UTC)
    data = pa.table({"at": [midnight + timedelta(hours=n) for n in range(-24, 72)]})
    catalog.create_table("db.t", data.schema).append(data)
    assert write(catalog, overwriting(Windows("at", (local_day(*day),))), []).result.deleted_rows == hours


@pytest.mark.parametrize(
    ("values", "term"),
    [
        ([date(2013, 3, 10)], "day(c)"),
        ([datetime(2013, 3, 10, 23, 59)], "day(c)"),
        ([datetime(2013, 3, 11, 3, 59, tzinfo=UTC)], "day(c)"),
        (["2013-03-10"], "c"),
    ],
)
def test_a_new_table_is_partitioned_by_the_window_and_a_rerun_replaces_it(catalog, values, term):
    for _ in range(2):
        written = write(catalog, overwriting(Windows("c", (local_day(2013, 3, 10),))), {"c": values})
    assert (written.table.partition_by, rows(pyiceberg_rows(written.table))) == ([term], values)
    assert written.to_json()["snapshot_id"] == str(written.table.snapshot().id)
    with pytest.raises(InvalidRows):
        write(catalog, overwriting(Windows("c", (local_day(2013, 3, 11),))), {"c": values})


def test_windows_that_a_column_cannot_tell_apart_are_refused(catalog):
    repeated = datetime(2013, 11, 3, 1, tzinfo=NEW_YORK)
    hour = Windows("c", ((repeated, repeated.replace(fold=1)),))
    for values, message in (
        ([date(2013, 11, 3)], "shorter than a day"),
        ([datetime(2013, 11, 3, 1)], "clocks go back"),
    ):
        with pytest.raises(InvalidArgument, match=message):
            write(catalog, overwriting(hour), {"c": values})
    with pytest.raises(UnknownColumn):
        write(catalog, overwriting(hour), {"d": [1]})
    assert catalog.list_tables() == []


@pytest.mark.parametrize("mode", ["append", "upsert", "overwrite_partitions"])
def test_every_mode_refuses_rows_that_the_run_does_not_own(catalog, mode):
    destination = {"table": "db.t", "mode": mode, "slices": [(Keys("k", ("7",)),)], "on": ["k"] * (mode == "upsert")}
    write(catalog, destination, iter([[{"k": 7}]]), run=Run("a"))
    with pytest.raises(InvalidRows, match="k=null"):
        write(catalog, destination, [{"k": 7}, {"k": None}], run=Run("b"))
    assert rows(catalog.load_table("db.t")) == [7]


def test_no_columns_and_no_table_make_nothing(catalog):
    assert write(catalog, {"table": "db.t"}, []).to_json()["snapshot_id"] is None
    assert catalog.list_tables() == []
