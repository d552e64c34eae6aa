"""The last part of the demo: a change feed of flights, and a table in SQL that follows it."""

import pyarrow as pa
import pyarrow.compute as pc

from examples.dagster_project.definitions import all_flights
from iceberg_orchestrate import Catalog, Table, load_catalog

BOARD, TOTALS = "live.departures", "live.daily_totals"
QUERY = f"select day, count(*) as flights, count(dep_delay) as departed from {BOARD} group by day"
SNOWSTORM = 8  # of February 2013


def events(flights: pa.Table, op: str, position: int) -> pa.Table:
    """What a database's log would say of these flights."""
    count = flights.num_rows
    return flights.append_column("lsn", pa.repeat(position, count)).append_column("op", pa.repeat(op, count))


def run_demo() -> None:
    february = all_flights().filter(pc.field("month") == 2).select(["day", "carrier", "flight", "origin", "dep_delay"])
    february = february.append_column("id", pa.array(range(february.num_rows)))
    timetable = events(february.drop_columns("dep_delay"), "insert", 1)
    storm = february.filter(pc.field("day") == SNOWSTORM)
    departed, cancelled = (storm.filter(pc.field("dep_delay").is_null() == gone) for gone in (False, True))

    catalog = load_catalog()
    for name in (TOTALS, BOARD):  # of an earlier demo
        if catalog.table_exists(name):
            catalog.drop_table(name, purge=True)
    board = catalog.create_table(BOARD, february.schema.append(pa.field("lsn", pa.int64())))

    merge(board, "February's timetable", timetable)
    refresh(catalog)
    changes = pa.concat_tables([events(departed, "update", 2), events(cancelled, "delete", 2)])
    merge(board, f"The departures and cancellations of February {SNOWSTORM}, in a snowstorm", changes)
    refresh(catalog)
    merge(board, "The timetable, delivered again and late", timetable)
    refresh(catalog)


def merge(board: Table, what: str, feed: pa.Table) -> None:
    result = board.merge(feed, on=["id"], order_by="lsn", delete_when="op = 'delete'", exclude=["op"])
    counts = f"{result.added_rows:,} rows added, {result.updated_rows:,} updated, {result.deleted_rows:,} deleted"
    print(f"{what}: {feed.num_rows:,} events.\n  Merged into {BOARD}: {counts}.")


def refresh(catalog: Catalog) -> None:
    result = catalog.refresh(TOTALS, QUERY)
    table = catalog.load_table(TOTALS)
    (day,) = table.scan(f"day = {SNOWSTORM}").to_arrow().to_pylist()
    print(
        f"  Refreshed {TOTALS}: {result.strategy}, {result.added_rows + result.updated_rows} of its "
        f"{table.scan().count()} rows written. February {SNOWSTORM} has {day['flights']} flights, "
        f"{day['departed']} departed."
    )
