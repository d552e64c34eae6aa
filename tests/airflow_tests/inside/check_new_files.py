"""Tasks that load each file once, and the sensor that waits for one."""

import json
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import fsspec
import pendulum
import pytest

from iceberg_orchestrate import CommitConflict, InvalidArgument, NewFiles, UnreadableFile, UnsafeOperation
from iceberg_orchestrate.airflow import (
    IcebergNewFilesSensor,
    IcebergPublishOperator,
    IcebergWriteOperator,
    files_sensor,
    iceberg_asset,
)
from iceberg_orchestrate.airflow import landing as places
from iceberg_orchestrate.airflow.compat import task
from tests.airflow_tests.inside.check_sensor import MODES, CronDataIntervalTimetable
from tests.airflow_tests.inside.check_write import GuardedFileSystem, ObjectStoragePath, attach
from tests.airflow_tests.inside.harness import dies_on_try, judged, live_as_triggerer, new_dag, run
from tests.ingest.landing import Landing


@pytest.fixture
def landing(tmp_path):
    return Landing(tmp_path / "landing")


def loading(source, dag=None, **options):
    with dag or new_dag() as dag:
        IcebergWriteOperator(task_id="load", table="db.t", source=source, **{"new_only": True, **options})
    return dag


def ids(catalog):
    return judged(catalog.load_table("db.t"), "id")


def test_each_file_once_then_a_skip_without_an_event_then_a_full_refresh(catalog, landing):
    outlets, refresh = [iceberg_asset("db.t", watch=False)], "{{ dag_run.conf.get('refresh') }}"
    dag = loading(f"{landing.folder}/{{{{ 'in' }}}}", outlets=outlets, full_refresh=refresh)
    landing.put("in/a.csv", 1, 2)
    assert [(event["loaded_files"], event["added_rows"]) for event in run(dag).events()] == [(1, 2)]
    idle = run(dag)
    assert (idle.states("load"), idle.events()) == (["skipped"], [])
    landing.put("in/a.csv", 3)
    assert run(dag, refresh=True).xcom("load")["deleted_rows"] == 2
    assert ids(catalog) == [3]


def test_a_retry_finishes_a_backlog_and_the_next_reports_all_of_it(catalog, landing):
    for number in (1, 2, 3):
        landing.put(f"{number}.csv", number)
    verdicts = [True, False, True, True]
    with new_dag() as dag:

        @task.iceberg(table="db.t", retries=2, audit=lambda _: verdicts.pop(0), post_execute=dies_on_try(2))
        def load():
            return NewFiles(landing.pattern, max_files=1)

        load()
    outcome = run(dag).xcom("load")
    assert (outcome["skipped"], outcome["added_rows"], ids(catalog)) == (True, 3, [1, 2, 3])
    assert outcome["snapshot_id"] == str(catalog.table("db.t").snapshot().id)


def test_mapped_tasks_share_a_record_and_a_clear_may_shift_their_list(catalog, landing):
    sources = [landing.put("b.csv", 2), landing.pattern]
    with new_dag() as dag:
        listed = task(lambda: sources, task_id="list")()
        IcebergWriteOperator.partial(task_id="load", table="db.t", new_only=True).expand(source=listed)
    done = run(dag)
    assert (done.state, ids(catalog)) == ("success", [2])
    sources[:] = [landing.put("a.csv", 1), sources[0]]
    assert (done.clear().state, ids(catalog)) == ("success", [1, 2])


def test_a_cleared_merge_does_not_apply_its_file_again(catalog, landing):
    landing.put("a.csv", 1, 2)
    done = run(loading(landing.pattern, on="id"))
    catalog.table("db.t").delete("id = 2")
    landing.put("b.csv", "1,11")
    assert (done.clear().state, judged(catalog.table("db.t"))) == ("success", [(1, 11)])


def test_a_task_that_gets_new_only_does_not_double_its_earlier_rows(catalog, landing):
    sources = [landing.put("a.csv", 1), landing.put("b.csv", 2)]

    def mapped(dag_id, **options):
        with new_dag() as dag:
            dag.dag_id = dag_id or dag.dag_id
            IcebergWriteOperator.partial(task_id="load", table="db.t", **options).expand(source=sources)
        return run(dag)

    dag_id = mapped(None, write_key="{{ task.source }}").dag.dag_id
    assert "loaded_until" in mapped(dag_id, new_only=True).error("load", UnsafeOperation)
    until = datetime.fromtimestamp(Path(sources[1]).stat().st_mtime, UTC)
    sources.append(landing.put("c.csv", 3))
    assert mapped(dag_id, new_only=True, loaded_until=until).state == "success"
    assert ids(catalog) == [1, 2, 3]


def test_a_backfill_adds_only_the_late_files_of_its_interval(catalog, landing):
    dag = new_dag(schedule=CronDataIntervalTimetable("@daily", timezone="UTC"), start_date=datetime(2026, 3, 1))
    loading(f"{landing.folder}/{{{{ data_interval_start | ds }}}}", dag, time_column="at")
    for number, day in enumerate((2, 1, 2)):
        landing.put(f"2026-03-0{day}/{number}.csv", f"{number},2026-03-0{day}T08:00Z", header="id,at")
        assert run(dag, pendulum.datetime(2026, 3, day + 1, number)).xcom("load")["added_rows"] == 1
    assert ids(catalog) == [0, 1, 2]


def test_staged_files_count_once_they_are_published(catalog, landing):
    landing.put("a.csv", 1)
    assert run(loading(landing.pattern, branch="rival")).clear().state == "success"
    assert catalog.table("db.t").scan(ref="rival").count() == 1
    with new_dag() as dag:
        staged = {"table": "db.t", "branch": "stage"}
        load = IcebergWriteOperator(task_id="load", source=NewFiles(landing.pattern), **staged)
        load >> IcebergPublishOperator(task_id="publish", drop_branch=True, **staged)
    assert [run(dag).states("publish") for _ in range(2)] == [["success"], ["skipped"]]
    with pytest.raises(CommitConflict):
        catalog.table("db.t").publish("rival")
    assert ids(catalog) == [1]


def test_a_bad_row_is_set_aside_once_though_the_task_is_retried(catalog, landing):
    landing.put("a.csv", 1, "2,20,ragged", 3)
    dag = loading(landing.pattern, bad_rows="quarantine", file_column="origin", retries=1, post_execute=dies_on_try(1))
    assert run(dag).state == "success"
    assert (ids(catalog), judged(catalog.table("db.t__quarantine"), "line, text")) == ([1, 3], [(3, "2,20,ragged")])


def test_what_a_new_files_as_the_source_would_ignore_is_refused(landing):
    with pytest.raises(InvalidArgument, match="not rendered"):
        loading(NewFiles("landing/{{ ds }}"), new_only=False)
    for idle in ({"load_name": "other"}, {"write_key": "once"}):
        with pytest.raises(InvalidArgument, match=next(iter(idle))):
            loading(NewFiles(landing.pattern), new_only=False, **idle)


@pytest.mark.parametrize("mode", MODES)
def test_the_sensor_waits_past_loaded_and_skipped_files(catalog, landing, monkeypatch, mode):
    landing.put("a.csv", 1)
    catalog.create_table("db.t", [{"name": "id", "type": "long"}, {"name": "amount", "type": "long"}])
    catalog.table("db.t").append(NewFiles(landing.pattern, name="orders"))
    arriving, look = ["a.csv", "b.csv"], places.Landing.look

    def look_and_move(*arguments):
        if (found := look(*arguments)) is None:
            landing.put(arriving.pop(0), 2)
        return found

    monkeypatch.setattr(places.Landing, "look", look_and_move)
    with new_dag() as dag:
        asked = {"source": f"{landing.folder}/{{{{ '*' }}}}.csv", "load_name": "orders", "on_change": "skip"}
        IcebergNewFilesSensor(task_id="wait", table="db.t", poke_interval=0, **asked, **MODES[mode])
    assert (run(dag).xcom("wait")["files"], arriving) == ([str(landing.folder / "b.csv")], [])


def test_an_object_storage_path_is_known_alike_by_task_and_trigger_which_stores_no_key(catalog, monkeypatch):
    fsspec.register_implementation("guarded", GuardedFileSystem, clobber=True)
    store = GuardedFileSystem(key="sesame")
    attach("guarded", conn_id="new", fs=store)
    path = ObjectStoragePath("guarded://bucket/new/*.csv", conn_id="new")
    store.pipe_file("/bucket/new/a.csv", b"id\n1\n")
    with new_dag() as dag:
        asked = {"table": "db.t", "source": path, "min_age": timedelta(0)}
        IcebergNewFilesSensor(task_id="wait", **asked) >> IcebergWriteOperator(task_id="load", new_only=True, **asked)
    assert run(dag).state == "success"
    store.pipe_file("/bucket/new/b.csv", b"id\n2\n")
    answers = [ConnectionError("down"), store]

    def file_system(protocol, conn_id):
        assert (protocol, conn_id) == ("guarded", "new")
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    async def first_event():
        return (await anext(type(trigger)(**trigger.serialize()[1]).run())).payload

    monkeypatch.setattr(places, "file_system", file_system)
    asked = places.Landing.of(path, None, None, timedelta(0)).text
    trigger = files_sensor.IcebergNewFilesTrigger("iceberg_default", "db.t", "main", asked, 0)
    assert [Path(file).name for file in live_as_triggerer(first_event())["files"]] == ["b.csv"]
    assert "sesame" not in json.dumps(trigger.serialize())


def test_the_storage_options_of_a_new_files_are_not_stored_or_logged(catalog, caplog, capfd):
    fsspec.register_implementation("guarded", GuardedFileSystem, clobber=True)
    GuardedFileSystem(key="sesame").pipe_file("/bucket/own/a.csv", b"id\n1\n")
    files = NewFiles("guarded://bucket/own", storage_options={"key": "sesame"}, min_age=timedelta(0))
    done = run(loading(files, new_only=False))
    assert (done.state, ids(catalog)) == ("success", [1])
    stored = b"".join(path.read_bytes() for path in Path(os.environ["AIRFLOW_HOME"]).glob("airflow.db*"))
    assert b"bucket/own" in stored
    assert "sesame" not in stored.decode("latin-1") + caplog.text + "".join(capfd.readouterr())


def test_a_sensor_refuses_secrets_and_names_a_store_that_airflow_lacks():
    for source in (
        "sftp://me:sesame@127.0.0.1/in",
        NewFiles("memory://bucket/in", storage_options={"secret": "sesame"}),
        [ObjectStoragePath("memory://bucket/in", secret="sesame")],
    ):
        with pytest.raises(InvalidArgument, match="conn_id") as refusal:
            IcebergNewFilesSensor(task_id="wait", table="db.t", source=source)
        assert "sesame" not in str(refusal.value)
    with pytest.raises(UnreadableFile, match="No filesystem registered for scheme memory"):
        places.Landing.of(ObjectStoragePath("memory://bucket/in"), None, None, None).sources()
