"""The command in the recipe for backfills, which needs a running scheduler."""

import shlex
from datetime import date

from examples.airflow_servers import Deployment
from tests.engines.airflow_tests.running import RunningAirflow
from tests.engines.servers import free_port
from tests.support import pyiceberg_rows, rows, snippets
from tests.tutorial import save_files

PAGE = "docs/recipes/backfills.md"


def test_it_replaces_just_the_days_that_it_names(catalog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_files(PAGE, tmp_path)
    (tmp_path / "exports").mkdir()
    command = snippets(PAGE, "sh")[1]
    with Deployment(tmp_path / "airflow", free_port(), tmp_path / "dags") as servers:
        airflow = RunningAirflow(servers, catalog)
        airflow.until("the DAG is known", lambda: airflow.query("SELECT 1 FROM serialized_dag"))

        def backfill(command, amount):
            for day in range(1, 5):
                (tmp_path / f"exports/2026-03-0{day}.csv").write_text(f"day,amount\n2026-03-0{day},{amount}\n")
            assert servers.start(*shlex.split(command)[1:]).wait() == 0
            servers.kill("backfill")
            unfinished = "SELECT 1 FROM backfill WHERE completed_at IS NULL"
            airflow.until("the backfill ended", lambda: not airflow.query(unfinished))

        backfill(command.replace("03-02", "03-01").replace("03-03", "03-04"), -1)
        backfill(command, 7)

    expected = [(date(2026, 3, day), amount) for day, amount in enumerate([-1, 7, 7, -1], 1)]
    assert rows(pyiceberg_rows(catalog.load_table("shop.sales"))) == expected
