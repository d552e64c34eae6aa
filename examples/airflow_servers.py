"""Airflow's four servers on this machine, with the DAGs in dags/. This is `make airflow`.

`airflow standalone` does much the same, but also serves task logs on every network interface.
"""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import httpx
import psutil

from examples.airflow_home import DAGS, environment

SERVERS = {
    "api-server": [],
    "dag-processor": [],
    "scheduler": ["--skip-serve-logs"],
    "triggerer": ["--skip-serve-logs"],
}


class Deployment:
    """Use it in a `with` block. Each server logs to a file of its name in `home`."""

    def __init__(
        self,
        home: Path,
        port: int,
        dags: Path = DAGS,
        settings: Mapping[str, str] | None = None,
        python: Path = Path(sys.executable),
    ) -> None:
        self._python = python
        self.home, self.port, self.url = home, port, f"http://127.0.0.1:{port}"
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._variables = environment(home, dags) | {
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "True",
            "AIRFLOW__CORE__PARALLELISM": "2",
            "AIRFLOW__DAG_PROCESSOR__PARSING_PROCESSES": "1",
            "NO_PROXY": "127.0.0.1",
            **(settings or {}),
        }

    def __enter__(self) -> "Deployment":
        try:
            with socket.create_server(("127.0.0.1", self.port)):
                pass
        except OSError:
            raise RuntimeError(f"Port {self.port} is in use. Choose another: make airflow PORT=8081") from None
        try:
            if self.start("db", "migrate").wait():
                raise RuntimeError(f"Airflow's database could not be set up. See {self.home / 'db.log'}")
            del self._processes["db"]
            self.start("api-server")
            self._wait_for("metadatabase")  # a task that starts before the API server is up fails
            for name in list(SERVERS)[1:]:
                self.start(name)
            self._wait_for("scheduler", "triggerer", "dag_processor")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
        deadline = time.monotonic() + 15
        for name, process in list(self._processes.items()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            self.kill(name)

    def start(self, name: str, *arguments: str) -> subprocess.Popen[bytes]:
        command = [str(self._python), "-m", "airflow", name, *arguments, *SERVERS.get(name, [])]
        with (self.home / f"{name}.log").open("a") as log:
            process = subprocess.Popen(command, env=self._variables, stdout=log, stderr=log, start_new_session=True)
        self._processes[name] = process
        return process

    def kill(self, name: str) -> None:
        """Without warning, and with its children."""
        process = self._processes.pop(name)
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        for child in family:  # some lead a process group of their own
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.wait()

    def require_running(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise RuntimeError(f"Airflow's {name} has stopped. See {self.home / name}.log")

    def _wait_for(self, *parts: str) -> None:
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline:
            self.require_running()
            with contextlib.suppress(httpx.TransportError):
                health = httpx.get(f"{self.url}/api/v2/monitor/health", trust_env=False).json()
                if all(health[part]["status"] == "healthy" for part in parts):
                    return
            time.sleep(0.5)
        raise RuntimeError(f"Airflow did not come up. See the logs in {self.home}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run Airflow with the example DAGs, until Ctrl-C.")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument(
        "--home", type=Path, default=Path(".demo"), help="where Airflow and the tables keep their files"
    )
    options = parser.parse_args()
    home = options.home.resolve()
    os.environ["ICEBERG_ORCHESTRATE_HOME"] = str(home)
    for number in (signal.SIGTERM, signal.SIGHUP):  # the servers have sessions of their own, and would outlive us
        signal.signal(number, signal.default_int_handler)
    print(f"Starting Airflow, which takes about a minute. Its logs are in {home / 'airflow'}", flush=True)
    try:
        with Deployment(home / "airflow", options.port) as airflow:
            print(f"Airflow is at {airflow.url} and asks for no password. Press Ctrl-C to stop it.", flush=True)
            while True:
                time.sleep(1)
                airflow.require_running()
    except KeyboardInterrupt:
        print("\nAirflow has stopped.")
    except RuntimeError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
