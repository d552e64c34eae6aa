"""The Airflow half of the demo: run dags/weather_load.py with real Airflow, and say what it did to the table."""

import json
import subprocess
import sys
from pathlib import Path

from examples.airflow_home import DAGS, environment

DAG_ID = "weather_load"


def run_demo(home: Path) -> None:
    """The table goes to the default catalog, which is under $ICEBERG_ORCHESTRATE_HOME."""
    from iceberg_orchestrate import load_catalog
    from iceberg_orchestrate.maintenance.results import human_bytes

    airflow_home = home.resolve() / "airflow"
    log, report = airflow_home / "demo.log", airflow_home / "demo.json"
    variables = environment(airflow_home)
    with log.open("w") as output:
        # In a process of its own, since Airflow reads its settings on import and takes over logging.
        command = [sys.executable, "-m", "examples.airflow_demo", str(report)]
        if subprocess.run(command, env=variables, cwd=DAGS.parent, stdout=output, stderr=output).returncode:
            raise SystemExit(f"The DAG {DAG_ID} failed. Its log is in {log}")
    xcoms = json.loads(report.read_text())
    history, compaction, expiry = xcoms["history"], xcoms["compact"], xcoms["expire"]
    name, before, after = compaction["table"], compaction["before"], compaction["after"]
    print(f"Airflow ran the DAG {DAG_ID}. The run {history[0]['orchestrate.run-id']} made:")
    for summary in history:
        rows, step = summary.get("orchestrate.added-rows"), summary["orchestrate.step"]
        change = f"{int(rows):,} rows" if rows else "the same rows, in fewer files"
        print(f"  snapshot {summary['snapshot_id']:>19}  {summary['operation']:<9}  task {step:<7}  {change}")
    print(
        f"  Compaction: {before['data_files']} data files ({human_bytes(before['size_bytes'])}) -> "
        f"{after['data_files']} ({human_bytes(after['size_bytes'])})"
    )
    print(
        f"  Expiry: {expiry['before']['snapshots']} snapshots -> {expiry['after']['snapshots']}, "
        f"{expiry['deleted_files']} files ({human_bytes(expiry['deleted_bytes'])}) deleted from disk"
    )
    print(f"  {name} holds {load_catalog().load_table(name).scan().count():,} rows.")


def _run_dag(report: Path) -> None:
    from airflow.dag_processing.dagbag import DagBag
    from airflow.models.xcom import XComModel
    from airflow.utils.db import upgradedb
    from airflow.utils.session import create_session
    from sqlalchemy import select

    upgradedb()
    sys.path.append(str(DAGS))
    run = DagBag(DAGS / f"{DAG_ID}.py").dags[DAG_ID].test()
    if run.state != "success":
        raise SystemExit(1)
    with create_session() as session:
        rows = session.scalars(select(XComModel).filter_by(dag_id=DAG_ID, run_id=run.run_id, key="return_value"))
        report.write_text(json.dumps({row.task_id: row.value for row in rows}))


if __name__ == "__main__":
    _run_dag(Path(sys.argv[1]))
