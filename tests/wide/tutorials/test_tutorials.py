"""Both tutorials from an empty folder: a real install, the real servers, and a real `kill -9`."""

import contextlib
import re
import time

import dagster as dg
import httpx
import psutil
import pytest

from tests.engines.servers import free_port
from tests.support import ROOT
from tests.tutorial import Reader, Terminal, check_tables, new_users_variables


class LiveReader(Reader):
    """It makes the requests that the UI's buttons make."""

    patience_seconds = 420

    def __init__(self, page, terminal, folder, usual_port):
        super().__init__(page, terminal, folder)
        port = free_port()
        self.text = self.text.replace(usual_port, str(port)).replace("~/iceberg_orchestrate", str(ROOT))
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def request(self, method, path, body=None):
        def answer():
            try:
                response = self.client.request(method, path, json=body)
            except httpx.ConnectError as error:
                raise AssertionError(error) from None
            assert response.is_success, response.text
            return response.json()

        return self.wait_until(answer)

    def type(self, commands):
        if "jobs -p" in commands:
            self.wait_until(self.has_no_run_left)
            time.sleep(45)  # longer than a poll, so that a refresh which the compaction had started would show
            self.wait_until(self.has_no_run_left)
            assert self.addresses() == {"127.0.0.1"}
            self.check_runs()
        super().type(commands)
        if re.search(r"&$", commands):
            self.open_ui()

    def addresses(self):
        sockets = []
        for process in self.terminal.still_running():
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


class Dagster(LiveReader):
    def __init__(self, terminal, folder):
        super().__init__("dagster.md", terminal, folder, "3000")
        self.labels = {
            "Reload definitions": self.reload,
            "Materialize selected": lambda: self.launch("__ASSET_JOB", assetSelection=[{"path": ["payouts"]}]),
            "Launch Run": lambda: self.launch("iceberg_maintenance"),
            "Success": lambda: self.wait_until(self.has_retried),
        }

    def ask(self, query, **variables):
        answer = self.request("POST", "/graphql", {"query": query, "variables": variables})
        assert "errors" not in answer, answer
        return answer["data"]

    def open_ui(self):
        self.ask("{ version }")
        self.instance = dg.DagsterInstance.from_config(str(self.folder / "dagster_home"))

    def reload(self):
        entries = "locationEntries { locationOrLoadError { ... on PythonError { message } } }"
        answer = self.ask(f"mutation {{ reloadWorkspace {{ ... on Workspace {{ {entries} }} }} }}")
        assert answer["reloadWorkspace"]["locationEntries"] == [{"locationOrLoadError": {}}]

    def launch(self, job, **selection):
        selector = {"repositoryLocationName": "definitions.py", "repositoryName": "__repository__", "jobName": job}
        fields = "__typename ... on LaunchRunSuccess { run { id } }"
        query = f"mutation($run: ExecutionParams!) {{ launchRun(executionParams: $run) {{ {fields} }} }}"
        self.run_id = self.ask(query, run={"selector": selector | selection})["launchRun"]["run"]["id"]

    def has_retried(self):
        assert self.instance.get_run_by_id(self.run_id).is_success
        (step,) = self.instance.get_run_step_stats(self.run_id)
        assert step.attempts == 2

    def has_no_run_left(self):
        assert all(run.is_finished for run in self.instance.get_runs())

    def check_runs(self):
        assert not [run for run in self.instance.get_runs() if run.is_failure_or_canceled]
        made = self.instance.fetch_materializations(dg.AssetKey("revenue"), 10, ascending=True).records
        strategies = [each.asset_materialization.metadata["iceberg/strategy"].value for each in made]
        assert strategies == ["full", "incremental", "incremental"]


class Airflow(LiveReader):
    def __init__(self, terminal, folder):
        super().__init__("airflow.md", terminal, folder, "8080")
        self.labels = {"Trigger": self.trigger, "Success": lambda: self.wait_until(self.has_retried)}

    def open_ui(self):
        self.client.headers["Authorization"] = f"Bearer {self.request('GET', '/auth/token')['access_token']}"

    def trigger(self):
        self.request("POST", f"/api/v2/dags/{self.last_saved.stem}/dagRuns", {"logical_date": None})

    def runs(self, dag_id="~"):
        return self.request("GET", f"/api/v2/dags/{dag_id}/dagRuns?order_by=id&limit=100")["dag_runs"]

    def has_retried(self):
        (task,) = self.request("GET", "/api/v2/dags/pay_out/dagRuns/~/taskInstances")["task_instances"]
        assert (task["state"], task["try_number"]) == ("success", 2)

    def has_no_run_left(self):
        assert {run["state"] for run in self.runs()} <= {"success", "failed"}

    def check_runs(self):
        assert "failed" not in {run["state"] for run in self.runs()}
        path = "/api/v2/dags/refresh_revenue/dagRuns/{dag_run_id}/taskInstances/refresh/xcomEntries/return_value"
        strategies = [
            self.request("GET", path.format(**run))["value"]["strategy"] for run in self.runs("refresh_revenue")
        ]
        # Each source's watcher reports its table when it starts, and the two events may or may not share a run.
        assert strategies in (["full", *["unchanged"] * n, "incremental", "incremental"] for n in (0, 1))


@pytest.mark.parametrize("host", [Dagster, Airflow])
def test_a_new_user_sees_what_the_tutorial_shows(host, tmp_path, monkeypatch):
    with Terminal(tmp_path, new_users_variables()) as terminal:
        host(terminal, tmp_path / "shop").follow()
        assert terminal.still_running(after_seconds=90) == []
    check_tables(tmp_path / "shop", monkeypatch)
