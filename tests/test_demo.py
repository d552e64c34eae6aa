import re
from collections import Counter

import pyarrow.compute as pc

from examples.changes_demo import BOARD, TOTALS, run_demo
from examples.dagster_project.definitions import all_flights
from tests.support import duckdb_query, pyiceberg_rows, rows


def test_the_demos_change_feed_and_sql_table_twice_on_one_home(catalog, capfd):
    february = rows(all_flights().filter(pc.field("month") == 2), "day", "dep_delay")
    flights = Counter(day for day, delay in february if day != 8 or delay is not None)
    for _ in range(2):
        run_demo()
        printed = capfd.readouterr()
        assert printed.err == ""
        assert re.findall(r"(\S+) rows added, (\S+) updated, (\S+) deleted", printed.out) == [
            ("24,951", "0", "0"),
            ("0", "458", "472"),
            ("0", "0", "0"),
        ]
        refreshes = re.findall(r"(\w+), (\d+) of its 28 rows written", printed.out)
        assert refreshes == [("full", "28"), ("incremental", "1"), ("unchanged", "0")]
        expected = [(day, flights[day], 458 if day == 8 else 0) for day in range(1, 29)]
        assert rows(pyiceberg_rows(catalog.load_table(TOTALS))) == expected
        totals = "SELECT day, count(*) AS flights, count(dep_delay) AS departed FROM t GROUP BY day"
        assert rows(duckdb_query(catalog.load_table(BOARD), totals)) == expected
