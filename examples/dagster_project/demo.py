"""The example project in one process, without a daemon: what `make demo` shows of Dagster."""

from pathlib import Path

import dagster as dg

from .definitions import defs, flights_sensor

DAYS = [f"2013-03-{day:02}" for day in range(7, 14)]
CLOCK_CHANGE = "2013-03-10"
QUIET = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}


def run_demo(home: Path) -> None:
    """Dagster keeps its runs under `home`. The tables go where $ICEBERG_ORCHESTRATE_HOME says."""
    (home / "dagster").mkdir(parents=True, exist_ok=True)
    with dg.DagsterInstance.local_temp(str(home / "dagster"), {"telemetry": {"enabled": False}}) as instance:
        for day in DAYS:
            written = materialize(instance, day)
        print(f"Materialized the New York days {DAYS[0]} to {DAYS[-1]}: {written['dagster/row_count']:,} flights.")

        written = materialize(instance, CLOCK_CHANGE)
        print(
            f"Materialized {CLOCK_CHANGE}, a day of 23 hours, again: its {written['dagster/partition_row_count']:,} "
            f"rows were replaced, and the table has {written['dagster/row_count']:,}."
        )

        tick = evaluate_sensor(instance, None)
        for request in tick.run_requests:
            job = defs.resolve_job_def(flights_sensor.job_name)
            result = job.execute_in_process(QUIET, instance=instance, tags=request.tags)
            totals = result.output_for_node("airport_totals").to_pylist()
            counts = ", ".join(f"{row['origin']} {row['flights']:,}" for row in totals)
            print(f"The sensor saw the new rows and started {job.name}: {counts}.")

        result = defs.resolve_job_def("iceberg_maintenance").execute_in_process(QUIET, instance=instance)
        for event in result.get_asset_observation_events():
            observation = event.asset_observation_data.asset_observation
            print(f"Maintenance of {observation.asset_key.to_user_string()}: {observation.metadata['summary'].value}.")

        tick = evaluate_sensor(instance, tick.cursor)
        print(f"After maintenance the sensor requested {len(tick.run_requests)} runs.")


def materialize(instance: dg.DagsterInstance, day: str) -> dict:
    result = defs.resolve_job_def("flights_job").execute_in_process(QUIET, instance=instance, partition_key=day)
    return {key: value.value for key, value in result.asset_materializations_for_node("flights")[0].metadata.items()}


def evaluate_sensor(instance: dg.DagsterInstance, cursor: str | None):
    with dg.build_sensor_context(instance, cursor, definitions=defs, resources=defs.resources) as context:
        return flights_sensor.evaluate_tick(context)
