"""Dagster's tutorial and recipes, with real jobs and no daemon. tests/wide/tutorials runs the servers."""

import runpy
import subprocess
import time
from datetime import date

import dagster as dg
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run

from tests.dagster_tests.helpers import QUIET, judged, key_range, metadata_of
from tests.support import snapshots_of, snippets
from tests.tutorial import (
    ReaderWithoutServers,
    Terminal,
    check_tables,
    die_instead_of_hanging,
    installed_variables,
    save_files,
)


class Dagster(ReaderWithoutServers):
    def __init__(self, terminal, folder, instance):
        super().__init__("dagster.md", terminal, folder)
        self.instance, self.cursor, self.strategies = instance, None, []
        self.labels = {
            "Reload definitions": self.reload,
            "Materialize selected": lambda: self.materialize([dg.AssetKey("payouts")]),
            "Launch Run": lambda: self.run(self.defs.resolve_job_def("iceberg_maintenance")),
            "Success": lambda: None,  # any run that fails raises
        }

    def reload(self):
        names = runpy.run_path(str(self.folder / "definitions.py")).values()
        (self.defs,) = [value for value in names if isinstance(value, dg.Definitions)]  # Dagster loads only one
        dg.Definitions.validate_loadable(self.defs)

    def run(self, job, **options):
        return job.execute_in_process(QUIET, instance=self.instance, **options)

    def materialize(self, keys):
        return self.run(self.defs.resolve_implicit_global_asset_job_def(), asset_selection=keys)

    def run_what_is_due(self):
        youngest = max(file.stat().st_mtime for file in self.folder.glob("landing/*"))
        time.sleep(max(0, youngest + 1.1 - time.time()))  # a sensor leaves a file that is under a second old
        sensor = self.defs.resolve_sensor_def("load_orders_new_files_sensor")
        with dg.build_sensor_context(self.instance, definitions=self.defs, resources=self.defs.resources) as context:
            for request in sensor.evaluate_tick(context).run_requests:
                self.run(self.defs.resolve_job_def(sensor.job_name), tags=request.tags)
        for schedule in self.defs.schedules or ():
            if schedule.default_status == dg.DefaultScheduleStatus.RUNNING:
                self.run(self.defs.resolve_job_def(schedule.job_name))
        due = dg.evaluate_automation_conditions(self.defs, self.instance, cursor=self.cursor)
        self.cursor = due.cursor
        if due.total_requested:
            self.strategies.append(
                metadata_of(self.materialize([dg.AssetKey("revenue")]), "revenue")["iceberg/strategy"]
            )


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.setenv("ICEBERG_ORCHESTRATE_HOME", str(tmp_path / "shop" / "lake"))
    hangs = die_instead_of_hanging(monkeypatch)
    with (
        Terminal(tmp_path, installed_variables()) as terminal,
        dg.instance_for_test({"telemetry": {"enabled": False}}) as instance,
    ):
        reader = Dagster(terminal, tmp_path / "shop", instance)
        reader.follow()
    assert (reader.strategies, len(hangs)) == (["full", "incremental", "incremental"], 1)
    check_tables(tmp_path / "shop", monkeypatch)


def test_pipes_with_a_script_that_is_killed_after_its_commit(catalog, tmp_path):
    save_files("docs/recipes/dagster-pipes.md", tmp_path)
    script, report = tmp_path / "score.py", "    pipes.report_asset_materialization("
    kill = "    if not result.skipped:\n        import os\n        os.kill(os.getpid(), 9)\n"
    script.write_text(script.read_text().replace(report, kill + report))
    job = runpy.run_path(str(tmp_path / "definitions.py"))["defs"].resolve_implicit_global_asset_job_def()

    instance, once = dg.DagsterInstance.ephemeral(), [(1, 0.9), (2, 0.4)]
    first = job.execute_in_process(QUIET, instance=instance)
    reported = metadata_of(first, "scores")
    assert (first.retry_attempts_for_node("scores"), reported["skipped"]) == (1, True)
    assert reported["snapshot_id"] == str(catalog.load_table("ml.scores").snapshot().id)
    assert judged(catalog, "ml.scores") == once

    again = instance.create_run_for_job(job, run_config=QUIET, root_run_id=first.run_id, parent_run_id=first.run_id)
    assert execute_run(InMemoryJob(job.with_executor_def(dg.in_process_executor)), again, instance).success
    assert judged(catalog, "ml.scores") == once

    job.execute_in_process(QUIET, instance=instance)
    assert judged(catalog, "ml.scores") == sorted(once * 2)


def test_a_backfill(catalog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_files("docs/recipes/backfills.md", tmp_path)
    (tmp_path / "exports").mkdir()

    def export(amount):
        for day in range(1, 5):
            (tmp_path / f"exports/2026-03-0{day}.csv").write_text(f"day,amount\n2026-03-0{day},{amount}\n")

    export(-1)
    job = runpy.run_path("definitions.py")["defs"].resolve_implicit_global_asset_job_def()
    job.execute_in_process(QUIET, tags=key_range("2026-03-01", "2026-03-04"))
    export(7)
    subprocess.run(["sh", "-ec", snippets("docs/recipes/backfills.md", "sh")[0]], env=installed_variables(), check=True)

    assert judged(catalog, "shop.sales") == [(date(2026, 3, d), n) for d, n in enumerate([-1, 7, 7, -1], 1)]
    assert len(snapshots_of(catalog.load_table("shop.sales"))) == 2
