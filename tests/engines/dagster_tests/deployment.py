"""A code server, a webserver and a daemon on loopback."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import dagster as dg
import httpx
import yaml

from tests.engines.servers import free_port

REPOSITORY = {"repositoryLocationName": "project", "repositoryName": "__repository__"}
_PATIENCE_SECONDS = 900  # only a failing test waits this long
_ENVIRONMENT = {"DAGSTER_GRPC_TIMEOUT_SECONDS": str(_PATIENCE_SECONDS), "no_proxy": "127.0.0.1"}
_INSTANCE = {
    "telemetry": {"enabled": False},
    "concurrency": {"runs": {"max_concurrent_runs": 3}},
    "run_retries": {"enabled": True, "max_retries": 1},
    "run_queue": {"dequeue_interval_seconds": 1},
}


class Deployment(contextlib.ExitStack):
    def __init__(self, home: Path):
        super().__init__()
        self.home, self._processes = home, {}
        self._code_port, self._web_port = str(free_port()), str(free_port())

    def start(self):
        self.home.mkdir()
        (self.home / "dagster.yaml").write_text(yaml.dump(_INSTANCE))
        server = {"host": "127.0.0.1", "port": int(self._code_port), "location_name": "project"}
        (self.home / "workspace.yaml").write_text(yaml.dump({"load_from": [{"grpc_server": server}]}))
        self.instance = self.enter_context(dg.DagsterInstance.from_config(str(self.home)))
        project = str(Path(__file__).with_name("project.py"))
        self._start("dagster", "api", "grpc", "-h", "127.0.0.1", "-p", self._code_port, "-f", project)
        self.wait_for("the code server", lambda: "Started Dagster code server" in self._log("dagster").read_text())
        self._start("dagster-webserver", "-h", "127.0.0.1", "-p", self._web_port)
        self.start_daemon()
        self.wait_for("the webserver", self._is_up)

    def start_daemon(self):
        self._start("dagster-daemon", "run")

    def kill_daemon(self):
        _kill(self._processes.pop("dagster-daemon"))

    def mutate(self, field, kind, value):
        """Call the GraphQL API as the UI does. `field` names its one argument $value."""
        query = f"mutation($value: {kind}!) {{ result: {field} {{ __typename ... on PythonError {{ message }} }} }}"
        answer = self._post(query, {"value": value})
        assert "Error" not in answer["data"]["result"]["__typename"], answer

    def runs(self, job_name=None, **tags):
        return self.instance.get_run_records(dg.RunsFilter(job_name=job_name, tags=tags), ascending=True)

    def wait_for_runs(self, count, job_name=None):
        def finished():
            runs = [record.dagster_run for record in self.runs(job_name)][:count]
            for failed in (run for run in runs if run.is_failure_or_canceled):
                events = (entry.dagster_event for entry in self.instance.all_logs(failed.run_id))
                raise AssertionError([event for event in events if event and event.is_failure])
            return sum(run.is_success for run in runs) == count

        self.wait_for(f"{count} runs of {job_name}", finished)

    def wait_for_quiet_sensor(self):
        """Until a tick that began after now has found nothing."""
        now = time.time()

        def skipped():
            states = [state for state in self.instance.all_instigator_state() if state.instigator_name == "watch"]
            ticks = [
                t for s in states for t in self.instance.get_ticks(s.instigator_origin_id, s.selector_id, after=now)
            ]
            assert not [tick.error for tick in ticks if tick.error]
            return any(tick.status.value == "SKIPPED" for tick in ticks)

        self.wait_for("a tick", skipped)

    def wait_for(self, what, is_done):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not is_done():
            if time.monotonic() > deadline or any(p.poll() is not None for p in self._processes.values()):
                logs = "\n".join(self._log(name).read_text()[-3000:] for name in self._processes)
                raise AssertionError(f"Gave up waiting for {what}.\n{logs}")
            time.sleep(1)

    def _start(self, program, *arguments):
        # Some fifty processes import Dagster, and without cached bytecode each would take twice as long.
        cache = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(self.home / "bytecode")}
        with self._log(program).open("ab") as log:
            self._processes[program] = subprocess.Popen(
                [Path(sys.executable).with_name(program), *arguments],
                cwd=self.home,
                env=os.environ | _ENVIRONMENT | cache | {"DAGSTER_HOME": str(self.home)},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_kill, self._processes[program])

    def _log(self, program):
        return self.home / f"{program}.log"

    def _post(self, query, variables=None):
        url = f"http://127.0.0.1:{self._web_port}/graphql"
        body = {"query": query, "variables": variables}
        return httpx.post(url, json=body, timeout=_PATIENCE_SECONDS, trust_env=False).json()

    def _is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return self._post("{ version }")


def _kill(process):
    """With the runs and steps that it started."""
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
