from collections import Counter

from examples.dagster_project.demo import run_demo
from tests.support import duckdb_query, pyiceberg_rows, rows, snapshots_of


def test_the_demo_loads_a_week_of_real_flights(catalog, isolated_home, capfd):
    run_demo(isolated_home)

    printed = capfd.readouterr()
    assert printed.err == ""
    assert "requested 0 runs" in printed.out.splitlines()[-1]
    flights = catalog.load_table("nyc.flights")
    assert [s.operation for s in snapshots_of(flights)] == ["append"] * 7 + ["overwrite", "replace"]
    expected = {"EWR": 2366, "JFK": 2195, "LGA": 1991}
    for read in (pyiceberg_rows(flights), duckdb_query(flights)):
        assert read.num_rows == 6552
        assert read["day"].to_pylist().count(10) == 908
        assert Counter(read["origin"].to_pylist()) == expected
    assert dict(rows(pyiceberg_rows(catalog.load_table("nyc.airport_totals")), "origin", "flights")) == expected
