"""Airflow's tutorial and recipe, with `dag.test()`. tests/wide/tutorials has the tutorial with its servers."""

from datetime import date

import pendulum

from tests.airflow_tests.inside.harness import FOLDER, DagBag, judged, run
from tests.tutorial import (
    ReaderWithoutServers,
    Terminal,
    check_tables,
    die_instead_of_hanging,
    installed_variables,
    save_files,
)


def dag_in(path):
    bag = DagBag(FOLDER, collect_dags=False)
    (dag,) = bag.process_file(str(path))
    assert dag.dag_id == path.stem
    return dag


class Airflow(ReaderWithoutServers):
    def __init__(self, terminal, folder):
        super().__init__("airflow.md", terminal, folder)
        self.due, self.strategies = [], []
        self.labels = {"Trigger": lambda: self.run(self.last_saved.stem), "Success": lambda: None}

    def run(self, dag_id):
        outcome = run(dag_in(self.folder / "dags" / f"{dag_id}.py"))
        assert outcome.state == "success"
        return outcome

    def type(self, commands):
        super().type(commands)
        self.due += ["load_orders"] * ("> landing/" in commands) + ["mirror_customers"] * ("crm.py" in commands)

    def run_what_is_due(self):
        for dag_id in self.due:
            self.run(dag_id)
        if (self.folder / "dags/refresh_revenue.py").exists() and (self.due or not self.strategies):
            self.strategies.append(self.run("refresh_revenue").xcom("refresh")["strategy"])
        self.due = []


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.setenv("ICEBERG_ORCHESTRATE_HOME", str(tmp_path / "shop" / "lake"))
    hangs = die_instead_of_hanging(monkeypatch)
    with Terminal(tmp_path, installed_variables()) as terminal:
        reader = Airflow(terminal, tmp_path / "shop")
        reader.follow()
    assert (reader.strategies, len(hangs)) == (["full", "incremental", "incremental"], 1)
    check_tables(tmp_path / "shop", monkeypatch)


def test_a_backfill(catalog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_files("docs/recipes/backfills.md", tmp_path)
    (tmp_path / "exports").mkdir()
    dag = dag_in(tmp_path / "dags/load_sales.py")
    for amount, days in [(-1, (1, 2, 3, 4)), (7, (2, 3))]:
        for day in days:
            (tmp_path / f"exports/2026-03-0{day}.csv").write_text(f"day,amount\n2026-03-0{day},{amount}\n")
            # As a run that is triggered by hand, it gets the interval that ends at this time.
            assert run(dag, pendulum.datetime(2026, 3, day + 1)).state == "success"
    assert judged(catalog.load_table("shop.sales")) == [(date(2026, 3, d), n) for d, n in enumerate([-1, 7, 7, -1], 1)]
