"""What a test asks of a real Airflow deployment, and of the catalog beside it."""

import contextlib
import json
import sqlite3
import time

import httpx
import pyarrow as pa

from tests.support import duckdb_query, pyiceberg_catalog, rows

FINISHED = ("success", "failed")


class RunningAirflow:
    def __init__(self, servers, catalog):
        self.servers, self.catalog = servers, catalog
        self.client = httpx.Client(base_url=f"{servers.url}/api/v2", timeout=120, trust_env=False)
        token = self.client.get(f"{servers.url}/auth/token").json()["access_token"]
        self.client.headers["Authorization"] = f"Bearer {token}"

    def call(self, method, path, body=None, **query):
        response = self.client.request(method, path, json=body, params=query)
        assert response.is_success, response.text
        return response.json()

    def until(self, what, holds):
        deadline = time.monotonic() + 420
        while not holds():
            self.servers.require_running()
            assert time.monotonic() < deadline, f"Never saw that {what}. The logs are in {self.servers.home}"
            time.sleep(1)

    def add_connection(self, conn_id, extra):
        self.call(
            "POST", "/connections", {"connection_id": conn_id, "conn_type": "iceberg", "extra": json.dumps(extra)}
        )

    def trigger(self, dag_id):
        self.call("POST", f"/dags/{dag_id}/dagRuns", {"dag_run_id": "manual", "logical_date": None})

    def runs(self, dag_id):
        return [run["state"] for run in self.call("GET", f"/dags/{dag_id}/dagRuns")["dag_runs"]]

    def tasks(self, dag_id):
        found = self.call("GET", f"/dags/{dag_id}/dagRuns/manual/taskInstances")["task_instances"]
        return {ti["task_id"]: (ti["state"], ti["try_number"]) for ti in found}

    def finish(self, dag_id):
        self.until(f"{dag_id} ended", lambda: self.runs(dag_id)[0] in FINISHED)
        return self.tasks(dag_id)

    def events(self, name="db.events"):
        """From the database, since the API of 3.1 fails on an event whose run has yet to start."""
        found = self.query("SELECT a.name, e.extra FROM asset_event e JOIN asset a ON a.id = e.asset_id ORDER BY e.id")
        return [json.loads(extra) for asset, extra in found if asset == name]

    def query(self, sql):
        with contextlib.closing(sqlite3.connect(self.servers.home / "airflow.db", timeout=60)) as database:
            return database.execute(sql).fetchall()

    def ids(self, name):
        return rows(duckdb_query(self.catalog.load_table(name), "SELECT id FROM t"))

    def outsider_appends(self, name, number):
        pyiceberg_catalog(self.catalog).load_table(name).append(pa.table({"id": [number]}))
