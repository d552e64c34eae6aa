"""The settings of a private Airflow that listens on this machine only."""

import os
import sys
from pathlib import Path

DAGS = Path(__file__).resolve().parents[1] / "dags"


def environment(airflow_home: Path, dags: Path = DAGS) -> dict[str, str]:
    """This process's variables, without any that would point Airflow at somebody's real database or catalog."""
    airflow_home.mkdir(parents=True, exist_ok=True)
    return {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "AIRFLOW_HOME": str(airflow_home.resolve()),
        "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
        "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
        "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "False",
    }
