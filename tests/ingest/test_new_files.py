"""Each file is loaded once, whatever happens to the folder, the table or the loader."""

import os
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from unittest import mock

import pyarrow as pa
import pytest

from iceberg_orchestrate import (
    AlreadyExists,
    AuditFailed,
    CommitConflict,
    InvalidArgument,
    InvalidRows,
    NewFiles,
    NoMatchingFiles,
    Run,
    UnreadableFile,
    UnsafeOperation,
)
from iceberg_orchestrate.ingest import file_load
from iceberg_orchestrate.ingest.new_files import arrivals
from iceberg_orchestrate.steps.draining import run_step
from iceberg_orchestrate.steps.output import Sharing
from tests.ingest.landing import SCHEMA, ids, judged, loaded, quarantined
from tests.steps import output, write
from tests.support import NOW, duckdb_query, rows, snapshots_of

REPLACING = {"on_change": "replace", "file_column": "origin"}
ASIDE = {"bad_rows": "quarantine"}


def before_the_commit(act):
    """Runs `act` once, when a loader has read its files and is about to record them."""
    finish, due = file_load.FileLoad.finish, [act]
    return mock.patch.object(file_load.FileLoad, "finish", lambda *a: (due and due.pop()(), finish(*a))[1])


def test_a_file_that_comes_late_or_sorts_early_is_loaded_once(catalog, target, landing):
    files = NewFiles(landing.pattern)
    landing.put("b.csv", 1, 2)
    assert target.append(files).added_rows == 2
    os.utime(landing.put("2020/a.csv", 3), (1, 1))
    assert target.append(files).added_rows == 1
    before = target.metadata_location
    assert target.append(files).snapshot_id is None
    assert target.metadata_location == before
    assert rows(duckdb_query(target), "id") == [1, 2, 3]
    assert loaded(catalog) == [("a.csv", 1), ("b.csv", 2)]


def test_the_record_outlives_compaction_and_expiry_of_every_table(catalog, target, landing):
    for number in range(3):
        landing.put(f"{number}.csv", number, "x,y")
        target.append(NewFiles(landing.pattern, **ASIDE))
        target.append([{"id": 10 + number}])
        for table in map(catalog.table, catalog.list_tables()):
            table.compact()
            table.expire_snapshots(NOW)
            table.remove_orphan_files(NOW, allow_recent=True)
    assert ids(target) == [0, 1, 2, 10, 11, 12]
    assert quarantined(catalog) == [(f"{n}.csv", 3, "x,y") for n in range(3)]


def test_another_spelling_or_a_link_is_the_same_file(target, landing, tmp_path, monkeypatch):
    path = landing.put("a.csv", 1)
    (tmp_path / "link").symlink_to(landing.folder)
    target.append(NewFiles(tmp_path / "link"))
    (landing.folder / "0-latest.csv").symlink_to(path)
    monkeypatch.chdir(landing.folder)
    for source in (path, f"file://{path}", "../landing/*.csv", "0-latest.csv", [".", tmp_path / "link"]):
        assert target.append(NewFiles(source)).snapshot_id is None, source
    landing.put("a.csv", 2)
    with pytest.raises(UnsafeOperation, match="link/a.csv has changed"):
        target.append(NewFiles(path))


def test_undo_and_rollback_make_files_new_and_clear_the_logs(catalog, target, landing):
    files = NewFiles(landing.pattern, **ASIDE)
    landing.put("a.csv", 1)
    first = target.append(files).snapshot_id
    landing.put("b.csv", 2, "x,1")
    for revert in (lambda: target.undo("second"), lambda: target.rollback(first)):
        target.append(files, run=Run("second"))
        assert (ids(target), quarantined(catalog)) == ([1, 2], [("b.csv", 3, "x,1")])
        revert()
        assert (loaded(catalog), quarantined(catalog)) == ([("a.csv", 1)], [])


def test_a_changed_file_stops_the_load_or_is_skipped(target, landing, caplog):
    landing.put("a.csv", 1)
    target.append(NewFiles(landing.pattern))
    landing.put("a.csv", 2)  # of the same size
    landing.put("b.csv", 3)
    with pytest.raises(UnsafeOperation, match="a.csv has changed.*on_change='replace'"):
        target.append(NewFiles(landing.pattern))
    assert ids(target) == [1]
    target.append(NewFiles(landing.pattern, on_change="skip"))
    assert ids(target) == [1, 3] and "a.csv has changed" in caplog.text


def test_a_changed_file_replaces_its_rows_and_its_bad_rows_in_one_snapshot(catalog, target, landing):
    files = NewFiles(landing.pattern, **REPLACING, **ASIDE)
    odd = landing.put("it's 100%.csv", 1, "two,20")
    other = landing.put("b.csv", 3, "four,40")
    target.append(files)
    target.compact()
    count = len(snapshots_of(target))
    landing.put("it's 100%.csv", 2)
    result = target.append(files)
    assert (result.added_rows, result.deleted_rows, len(snapshots_of(target))) == (1, 1, count + 1)
    assert judged(target, "id", "origin") == [(2, odd), (3, other)]
    assert quarantined(catalog) == [("b.csv", 3, "four,40")]


def test_rows_that_do_not_name_their_file_are_not_replaced(target, landing):
    landing.put("a.csv", 1)
    target.append(NewFiles(landing.pattern))
    landing.put("a.csv", 2)
    with pytest.raises(UnsafeOperation, match="loaded without the column 'origin'"):
        target.append(NewFiles(landing.pattern, **REPLACING))
    target.overwrite(NewFiles(landing.pattern, **REPLACING))
    target.rename_column("origin", "source")
    landing.put("a.csv", 3)
    target.append(NewFiles(landing.pattern, on_change="replace", file_column="source"))
    assert ids(target) == [3]


def test_a_replacement_on_a_branch_is_published_beside_other_writes(catalog, target, landing):
    files = NewFiles(landing.pattern, **REPLACING, **ASIDE)
    landing.put("a.csv", 1)
    target.append(files)
    landing.put("a.csv", 2, "bad")
    target.append(files, branch="staged")
    target.append([{"id": 9}])
    assert quarantined(catalog) == []
    target.publish("staged")
    assert (ids(target), quarantined(catalog)) == ([2, 9], [("a.csv", 3, "bad")])
    assert target.append(files).snapshot_id is None


def test_a_branch_and_main_that_both_loaded_do_not_merge(target, landing):
    target.append([{"id": 9}])
    landing.put("a.csv", 1)
    for branch in ("staged", "main"):
        target.append(NewFiles(landing.pattern), branch=branch)
    with pytest.raises(CommitConflict):
        target.publish("staged")
    assert ids(target) == [1, 9]


def test_a_failed_audit_leaves_the_files_new(catalog, target, landing):
    landing.put("a.csv", 1, "bad")
    with pytest.raises(AuditFailed):
        target.append(NewFiles(landing.pattern, **ASIDE), audit=lambda _: False)
    assert quarantined(catalog) == []
    target.append(NewFiles(landing.pattern, **ASIDE), audit=lambda _: True)
    assert (ids(target), quarantined(catalog)) == ([1], [("a.csv", 3, "bad")])


def test_a_backlog_is_cut_into_commits_oldest_first(target, landing):
    for name in "edcba":
        landing.put(f"{name}.csv", ord(name))
    assert target.append(NewFiles(landing.pattern, max_files=2), run=Run("one")).added_rows == 5
    assert [s.count("added-records") for s in snapshots_of(target)] == [2, 2, 1]
    assert rows(target.scan(snapshot_id=snapshots_of(target)[0].id), "id") == [ord("d"), ord("e")]


def test_the_loser_of_a_race_loads_what_the_winner_left(catalog, target, landing):
    first = landing.put("a.csv", 1, "bad")
    landing.put("b.csv", 2, "worse")
    with before_the_commit(lambda: target.append(NewFiles(first, **ASIDE))):
        assert target.append(NewFiles(landing.pattern, **ASIDE)).added_rows == 1
    assert (ids(target), quarantined(catalog)) == ([1, 2], [("a.csv", 3, "bad"), ("b.csv", 3, "worse")])


def test_unfinished_files_wait(target, landing, caplog):
    files = NewFiles(landing.folder, min_age=timedelta(minutes=1))
    os.utime(landing.put("young.csv", 1))
    landing.put("upload.csv.part", 2)
    os.truncate(landing.put("empty.csv"), 0)
    os.utime(landing.folder / "empty.csv", (1, 1))
    assert target.append(files).snapshot_id is None and "2 file(s) are left" in caplog.text
    os.utime(landing.folder / "young.csv", (1, 1))
    (landing.folder / "upload.csv.part").rename(landing.folder / "upload.csv")
    landing.put("empty.csv", 3)
    target.append(files)
    assert ids(target) == [1, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells that a file is open")
def test_a_writer_that_pauses_with_the_file_open_is_waited_for(target, landing):
    with open(landing.put("a.csv", 1), "a") as writer:
        assert target.append(NewFiles(landing.pattern)).snapshot_id is None
        writer.write("2,20\n")
    target.append(NewFiles(landing.pattern, min_age=timedelta(0)))
    assert ids(target) == [1, 2]


def test_a_fresh_file_is_watched_before_it_is_read(target, landing):
    os.utime(landing.put("whole.csv", 1), (time.time() + 3600,) * 2)  # from a machine whose clock is ahead
    os.utime(path := landing.put("growing.csv", 2))
    grow = threading.Thread(target=lambda: landing.put("growing.csv", 2, 3))
    with mock.patch("iceberg_orchestrate.ingest.new_files.time.sleep", lambda _: (grow.start(), grow.join())):
        target.append(NewFiles(landing.pattern))
    assert ids(target) == [1]
    target.append(NewFiles(path))
    assert ids(target) == [1, 2, 3]


@pytest.mark.parametrize("event", ["grows", "is cut short", "goes"])
def test_a_file_that_moves_while_it_is_read_is_left_out(target, landing, event):
    landing.put("a.csv", 1)
    path, read, due = landing.put("b.csv", 2), file_load.read_tallied, [True]
    act = {
        "grows": lambda: landing.put("b.csv", 2, 3),
        "is cut short": lambda: landing.put("b.csv", 2, '3,"3'),
        "goes": lambda: os.remove(path),
    }[event]
    with mock.patch.object(file_load, "read_tallied", lambda *a, **k: (due and due.pop() and act(), read(*a, **k))[1]):
        target.append(NewFiles(landing.pattern))
    assert ids(target) == [1]
    landing.put("b.csv", 2, 3)
    target.append(NewFiles(landing.pattern))
    assert ids(target) == [1, 2, 3]


def test_bad_rows_fail_the_load_or_go_to_the_quarantine(catalog, target, landing):
    path = landing.put("a.csv", 1, "x,20", 3, "4,40,400", 5)
    with pytest.raises(UnreadableFile, match="a.csv, line"):
        target.append(NewFiles(path))
    with pytest.raises(InvalidRows, match="2 of the 5 rows of .*a.csv are bad, which is more than 39%"):
        target.append(NewFiles(path, max_bad_share=0.39, **ASIDE))
    assert target.snapshot() is None
    target.append(NewFiles(path, name="landing", max_bad_share=0.4, **ASIDE), run=Run("nightly"))
    found = duckdb_query(catalog.table("db.t__quarantine"))
    assert rows(found, "file", "line", "text", "name", "run_id") == [
        (path, 3, "x,20", "landing", "nightly"),
        (path, 5, "4,40,400", "landing", "nightly"),
    ]
    assert "'id'" in rows(found, "line", "reason")[0][1] and ids(target) == [1, 3, 5]


def test_rows_that_a_user_takes_out_of_the_quarantine_stay_out(catalog, target, landing):
    landing.put("a.csv", 1, "Ada Lovelace,1", "fixed,2")
    target.append(NewFiles(landing.pattern, **ASIDE))
    quarantine = catalog.table("db.t__quarantine")
    assert target.erase("id = 7").copies == ("db.t__quarantine",)
    quarantine.delete("line = 4")
    assert quarantine.erase("line = 3").complete
    landing.put("b.csv", "new,3")
    target.append(NewFiles(landing.pattern, **ASIDE))
    assert quarantined(catalog) == [("b.csv", 2, "new,3")]
    assert not any("Ada" in str(catalog.table(name).scan().to_arrow().to_pylist()) for name in catalog.list_tables())


def test_a_log_that_a_crash_left_behind_is_brought_up_by_the_next_load(catalog, target, landing):
    landing.put("a.csv", 1, "bad")
    with mock.patch.object(file_load, "update_logs"):
        target.append(NewFiles(landing.pattern, **ASIDE))
    assert quarantined(catalog) == []
    for _ in range(2):
        target.append(NewFiles(landing.pattern, **ASIDE))
    assert (loaded(catalog), quarantined(catalog)) == ([("a.csv", 1)], [("a.csv", 3, "bad")])


def test_the_logs_go_with_a_rename_and_a_drop(catalog, target, landing):
    landing.put("a.csv", 1, "bad")
    target.append(NewFiles(landing.pattern, **ASIDE))
    renamed = catalog.rename_table("db.t", "other.u")
    landing.put("b.csv", 2, "worse")
    renamed.append(NewFiles(landing.pattern, **ASIDE))
    assert (ids(renamed), len(quarantined(catalog, "other.u"))) == ([1, 2], 2)
    assert len(renamed.maintain().companions) == 3
    catalog.drop_table("other.u")
    assert catalog.list_tables() == []


def test_a_table_in_the_place_of_a_log_is_left_alone(catalog, target, landing):
    catalog.create_table("db.t__files", SCHEMA).append([{"id": 7}])
    with pytest.raises(AlreadyExists, match="db.t__files"):
        target.append(NewFiles(landing.put("a.csv", 1)))
    assert (target.snapshot(), ids(catalog.table("db.t__files"))) == (None, [7])


def test_a_lost_record_stops_the_load_until_an_overwrite(catalog, target, landing):
    files = NewFiles(landing.put("a.csv", 1))
    target.append(files)
    catalog.drop_table(next(name for name in catalog.list_tables() if "__state_" in name))
    with pytest.raises(UnsafeOperation, match="not known which files"):
        target.append(files)
    target.overwrite(files)
    assert (target.append(files).snapshot_id, ids(target), loaded(catalog)) == (None, [1], [("a.csv", 1)])


def test_an_overwrite_loads_all_files_and_ends_other_records(catalog, target, landing):
    east, west = (NewFiles(landing.put(f"{name}.csv", len(name)), name=name, **ASIDE) for name in ("east", "w"))
    target.append(east), target.append(west)
    target.overwrite(east)
    assert (ids(target), loaded(catalog)) == ([4], [("east.csv", 1)])
    target.append(east), target.append(west)
    assert ids(target) == [1, 4]
    with pytest.raises(NoMatchingFiles):
        target.overwrite(NewFiles(f"{landing.folder}/*.json"))


def test_an_overwrite_of_some_rows_keeps_the_other_files_known(catalog, target, landing):
    landing.put("a/1.csv", 1), landing.put("b/1.csv", 11)
    target.append(NewFiles(landing.pattern))
    landing.put("b/1.csv", 12), landing.put("b/2.csv", 13)
    target.overwrite(NewFiles(landing.folder / "b"), "id > 10")
    assert (target.append(NewFiles(landing.pattern)).snapshot_id, ids(target)) == (None, [1, 12, 13])
    assert len(loaded(catalog)) == 3


def test_merges_take_new_files_and_one_extract_at_a_time(target, landing):
    landing.put("monday.csv", 1, 2)
    landing.put("after.csv", "2,7", 3)
    with pytest.raises(InvalidArgument, match="max_files=1"):
        target.merge(NewFiles(landing.pattern), "id", delete_missing=True)
    with pytest.raises(InvalidArgument, match="A merge cannot replace"):
        target.merge(NewFiles(landing.pattern, **REPLACING), "id")
    target.merge(NewFiles(landing.pattern, max_files=1), "id", delete_missing=True)
    landing.put("same.csv", 3)
    for _ in range(2):
        target.upsert(NewFiles(landing.pattern), ["id"])
    assert judged(target, "id", "amount") == [(2, 7), (3, 30)]


def test_a_retried_transaction_is_skipped_whole(catalog, target, landing):
    other = catalog.create_table("db.other", SCHEMA)
    for number in (1, 2):
        landing.put(f"{number}.csv", number)
        with catalog.transaction(run=Run("same")) as change:
            change.table("db.t").append(NewFiles(landing.pattern))
            change.table("db.other").append([{"id": 9}])
    assert (ids(target), ids(other)) == ([1], [9])
    target.append(NewFiles(landing.pattern))
    assert ids(target) == [1, 2]


def test_a_step_makes_its_table_and_a_retry_finishes_its_backlog(catalog, landing):
    to = output(catalog, run=Run("nightly"))

    def attempt():
        return run_step([to], lambda *_: [NewFiles(landing.pattern, max_files=1)], {})

    assert attempt() is None and catalog.list_tables() == []
    landing.put("a.csv", 1), landing.put("b.csv", 2)
    with (
        mock.patch.object(file_load.FileLoad, "committed", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        attempt()
    (done,) = attempt()
    assert (done.result.added_rows, done.result.skipped, ids(catalog.table("db.t"))) == (2, False, [1, 2])
    assert attempt()[0].result.skipped


def test_a_full_refresh_of_a_step_starts_the_record_anew(catalog, target, landing):
    files = NewFiles(landing.pattern, **ASIDE)
    landing.put("a.csv", 1, "bad"), (gone := landing.put("b.csv", 2))
    assert write(catalog, {}, files).to_json().items() >= {"loaded_files": 2, "bad_rows": 1}.items()
    landing.put("a.csv", 1, 3), os.remove(gone)
    run_step([output(catalog)], lambda *_: [files], {}, full_refresh=True)
    assert (ids(target), loaded(catalog), quarantined(catalog)) == ([1, 3], [("a.csv", 2)], [])


def test_a_table_with_rows_is_told_which_files_it_has(catalog, target, landing):
    os.utime(landing.put("old.csv", 1), (1000, 1000))
    target.append([{"id": 1}])
    landing.put("new.csv", 2)
    alone = {"sharing": Sharing(is_exclusive=True)}
    with pytest.raises(UnsafeOperation, match="loaded_until"):
        write(catalog, alone, NewFiles(landing.pattern))
    files = NewFiles(landing.pattern, loaded_until=datetime.fromtimestamp(1000, UTC))
    write(catalog, alone, files)
    os.utime(landing.put("late.csv", 3), (5, 5))
    write(catalog, alone, files)
    assert (ids(target), loaded(catalog)) == ([1, 2, 3], [("late.csv", 1), ("new.csv", 1), ("old.csv", None)])


def test_a_sensor_sees_what_a_load_would_take(catalog, landing):
    files, handle = NewFiles(landing.pattern), catalog.table("db.t")._handle
    assert arrivals(files, handle, "main") is None
    path = landing.put("a.csv", 1)
    assert arrivals(files, handle, "main").files == (path,)
    write(catalog, {}, files)
    assert arrivals(files, handle, "main") is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on_change": "reload"}, "'replace'"),
        ({"on_change": "replace"}, "Give file_column"),
        ({"max_bad_share": 0.1}, "bad_rows='quarantine'"),
        ({"max_bad_share": 5, **ASIDE}, "from 0 to 1"),
        ({"max_files": 0}, "1 or more"),
        ({"min_age": 30}, "a timedelta"),
        ({"loaded_until": datetime(2026, 1, 1)}, "with a zone"),
        ({"name": " "}, "printable"),
        ({"options": {"delimeter": ";"}}, "Did you mean 'delimiter'"),
    ],
)
def test_mistakes_show_at_once(options, words):
    with pytest.raises(InvalidArgument, match=words):
        NewFiles("landing", **options)


def test_no_secret_is_shown():
    files = NewFiles("sftp://me:hunter2@127.0.0.1/in", storage_options={"password": "hunter2"})
    assert repr(files) == "NewFiles('sftp://127.0.0.1/in')"


def test_a_quarantine_takes_no_delete_and_no_row_of_an_extract(catalog, landing):
    table = catalog.create_table(
        "db.t", pa.schema([("id", pa.int64()), ("lsn", pa.int64()), pa.field("v", pa.string(), False)])
    )
    landing.put("a.csv", "1,1,a,c", "2,1,b,c", "1,2,,d", ",3,c,c", "4,,d,c", header="id,lsn,v,op")
    table.merge(NewFiles(landing.pattern, **ASIDE), "id", order_by="lsn", delete_when="op = 'd'", exclude="op")
    assert (ids(table), [line for _, line, _ in quarantined(catalog)]) == ([2], [5, 6])
    with pytest.raises(InvalidArgument, match="whose line is quarantined"):
        table.merge(NewFiles(landing.pattern, max_files=1, **ASIDE), "id", delete_missing=True)


def test_an_overwrite_of_some_rows_refuses_what_would_falsify_the_record(catalog, landing):
    table, path = catalog.create_table("db.t", SCHEMA, ["amount"]), landing.put("a.csv", 1)
    table.append(NewFiles(path))
    landing.put("b.csv", 2), os.utime(landing.put("a.csv", "1,99"))
    with pytest.raises(UnsafeOperation, match="would drop its rows"):
        table.overwrite(NewFiles(landing.pattern, min_age=timedelta(hours=1)), "id < 9")
    with pytest.raises(UnsafeOperation, match="partitions that this write keeps"):
        table.overwrite_partitions(NewFiles(landing.pattern, min_age=timedelta(0)))
    assert judged(table, "id", "amount") == [(1, 10)]


@pytest.mark.parametrize("through_a_step", [False, True])
def test_a_retried_overwrite_is_skipped(catalog, target, landing, through_a_step):
    def overwrite():
        if through_a_step:
            return write(catalog, {"mode": "overwrite"}, files, Run("reload")).result
        return target.overwrite(files, run=Run("reload"))

    files, paths = NewFiles(landing.pattern), [landing.put("a.csv", 1)]
    assert not overwrite().skipped
    paths.append(landing.put("b.csv", 2))
    target.append(files)
    list(map(os.remove, paths))
    assert (overwrite().skipped, ids(target)) == (True, [1, 2])


def test_a_record_that_a_branch_brings_back_outlives_expiry(catalog, target, landing):
    before = target.append([{"id": 0}]).snapshot_id
    files = NewFiles(landing.put("a.csv", 1))
    after = target.append(files).snapshot_id
    target.rollback(before)
    target.create_branch("back", after)
    target.publish("back")
    assert loaded(catalog) == [("a.csv", 1)]
    target.drop_branch("back")
    target.append([{"id": 2}])
    target.expire_snapshots(NOW)
    assert (target.append(files).snapshot_id, ids(target)) == (None, [0, 1, 2])


def test_the_lines_of_a_broken_cell_are_not_taken_for_rows(catalog, landing):
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64(), "note": pa.string()}))
    path = landing.put("a.csv", "0,fine", '1,"order list:', "7,apples", '8,pears" (urgent)', "2,fine", header="id,note")
    with pytest.raises(UnreadableFile, match="line 3"):
        table.append(NewFiles(path, **ASIDE))


def test_a_rows_file_opens_no_version(catalog, landing):
    for day in (1, 2):
        landing.put(f"{day}.csv", f"1,5,{day}", header="id,amount,day")
        options = {"on": ["id"], "order_by": "day", "history": True}
        write(catalog, options, NewFiles(landing.pattern, file_column="origin"))
    assert judged(catalog.table("db.t"), "valid_from", "valid_to") == [(1, None)]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_no_text_is_named(target, landing):
    landing.put(os.fsdecode(b"caf\xe9.csv"), 1)
    with pytest.raises(UnreadableFile, match="caf.*is not UTF-8"):
        target.append(NewFiles(landing.pattern))


def test_an_overwrite_with_other_data_says_that_the_record_stays(target, landing, caplog):
    files = NewFiles(landing.put("a.csv", 1))
    target.append(files), target.overwrite(files, "id < 9"), target.overwrite(files)
    assert "keeps its position" not in caplog.text
    target.overwrite([{"id": 2}])
    assert "the incremental load 'files' keeps its position" in caplog.text
    with pytest.raises(InvalidArgument, match="by itself"):
        target.append([files])
