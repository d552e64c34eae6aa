import re

from examples.airflow_demo import run_demo
from tests.support import pyiceberg_rows


def test_the_demo_runs_twice_on_one_home(catalog, isolated_home, capfd):
    for _ in range(2):
        run_demo(isolated_home)
        table, story = catalog.load_table("weather.year"), capfd.readouterr()
        assert (len(story.out.splitlines()), story.err) == (8, "")
        assert re.search(rf"snapshot +{table.snapshot().id} +replace +task compact", story.out)
        assert table.snapshot().summary["orchestrate.run-id"] in story.out
        assert pyiceberg_rows(table).num_rows == 26_115
