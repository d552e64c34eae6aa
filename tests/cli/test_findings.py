"""What each finding of `health` says, and that the command beside it mends it when a shell runs it."""

import subprocess
import time
from contextlib import contextmanager
from datetime import timedelta

import pyarrow as pa
import pytest

from iceberg_orchestrate import AuditFailed, MaintenancePolicy
from iceberg_orchestrate.maintenance import health
from tests.support import NOW, metadata_of, pyiceberg_catalog, pyiceberg_rows, rows, snapshots_of

SCHEMA = pa.schema({"id": pa.int64(), "a,b": pa.string()})


@pytest.fixture
def days_ago(monkeypatch):
    @contextmanager
    def then(days):
        clock = time.time_ns
        with monkeypatch.context() as past:
            past.setattr("time.time_ns", lambda: clock() - days * 86_400 * 10**9)
            yield

    return then


def filled(catalog, name="db.t", count=3, **options):
    table = catalog.create_table(name, SCHEMA, **options)
    for number in range(count):
        table.append([{"id": number}])
    return table


def findings(cli, *arguments):
    return [finding for table in cli("health --format json", *arguments).json for finding in table["findings"]]


def words_of(command):
    """As a real shell splits the line."""
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True).stdout
    return words.decode().split("\0")[:-1]


def paste(cli, command):
    program, *arguments = words_of(command)
    assert program == "iceberg-orchestrate"
    return cli("", *arguments)


def messages(table, **policy):
    return {finding.kind: finding.message for finding in table.health(MaintenancePolicy(**policy)).findings}


@pytest.mark.parametrize("name", ["db.it's $(a) `b`; c  *", "-db.t"])
def test_the_command_carries_the_flags_and_mends_any_table(cli, catalog, answer, name):
    table = filled(catalog, name)
    flags = ["--older-than", "0", "--retain-last", "2", "--min-input-files", "3", "--strategy", "zorder"]
    flags += ["--sort-by", 'id,"a,b"', "--target-file-size-bytes", "1048576"]
    small, old = findings(cli, *flags)
    assert small["message"] == (
        "3 small data files are under 75% of the target size of 1.0 MiB. A partition is compacted once it has 3."
    )
    assert old["message"] == "1 snapshot is past retention, which keeps only the newest 2 snapshots."
    assert small["command"] == old["command"]
    assert cli("health", *flags).out.count(f"\n  {small['command']}\n") == 1
    answer(True)
    paste(cli, small["command"])
    assert findings(cli, *flags) == []
    assert (len(snapshots_of(table)), rows(table.scan().to_arrow(), "id")) == (2, [0, 1, 2])


def test_the_command_names_the_catalog_but_no_secret(cli, catalog, days_ago):
    with days_ago(3):
        table = filled(catalog)
    (finding,) = findings(cli, "--older-than", "1.5d", "--catalog", "default", "-p", "s3.secret-access-key=abc")
    assert finding["message"].startswith("2 snapshots are past retention, which keeps 36 hours of history and at least")
    assert finding["command"] == (
        "iceberg-orchestrate maintain db.t --older-than 36h --catalog default -p 's3.secret-access-key=***'"
    )
    assert [finding["command"] for finding in findings(cli, table.metadata_location, "--older-than", "0")] == [None]


def test_a_ref_that_aged_out_is_named_and_dropped(cli, catalog, days_ago, answer):
    with days_ago(3):
        table = filled(catalog, count=1)
    table.create_tag("v1", max_age=timedelta(days=2))
    (finding,) = findings(cli)
    assert finding["message"] == "The tag 'v1' is past its maximum age of 2 days."
    answer(True)
    assert finding["message"] in paste(cli, finding["command"]).err
    assert set(metadata_of(table).refs) == {"main"}


def test_findings_name_their_threshold_and_no_count_of_zero(catalog):
    table = catalog.create_table("db.t", SCHEMA, properties={"write.delete.mode": "merge-on-read"}, format_version=3)
    table.append([{"id": 1}, {"id": 2}])
    table.append([{"id": 3}])
    table.delete("id = 1")
    assert messages(table, max_manifests=2) == {
        "deletes": "1 data file is read through delete files. A file is rewritten once 30% of its rows are deleted, "
        "or with its partition.",
        "manifests": "3 manifests slow down planning. The limit is 2.",
    }
    table.compact()
    assert messages(table, strategy="sort", sort_by="id") == {"layout": "1 data file is not clustered by id (sort)."}


def test_no_command_is_offered_that_a_property_would_defeat(cli, catalog):
    table = filled(catalog, count=5, properties={"orchestrate.maintenance.compact": "false"})
    (finding,) = findings(cli)
    assert finding["command"] is None
    assert finding["message"].endswith("while the table property orchestrate.maintenance.compact is false.")
    assert messages(table, older_than=NOW, expire=False)["snapshots"].endswith("while the policy has expire=False.")


def test_large_metadata_is_mended_by_a_shorter_retention(cli, catalog, days_ago, answer, monkeypatch):
    with days_ago(4):
        table = filled(catalog, count=4)
    monkeypatch.setattr(health, "_LARGE_METADATA_BYTES", table.health().metadata_bytes - 1)
    (finding,) = findings(cli)
    assert finding["command"] == "iceberg-orchestrate maintain db.t --older-than 4d"
    answer(True)
    paste(cli, finding["command"])
    assert findings(cli) == []


def test_a_lagging_consumer_is_in_its_row_and_only_the_stale_lease_is_released(cli, catalog, days_ago, answer):
    stopped, live = (catalog.create_table(f"out.{name}", SCHEMA) for name in ("stopped", "live"))
    with days_ago(9):
        table = filled(catalog, count=1)
        stopped.append([{"id": 0}], consumed=table.consumer("copy", into=stopped).poll())
        table.append([{"id": 1}])
    live.append([{"id": 0}], consumed=table.consumer("copy", into=live).poll())
    assert "copy: stale, 9 d behind" in cli("health db").out.splitlines()[1]
    (finding,) = findings(cli, "db")
    assert "has left a write unread for 9 days, and holds back expiry. The limit is 7 days." in finding["message"]
    answer(True)
    paste(cli, finding["command"])
    assert [lag.target for lag in table.health().consumers] == ["out.live"]


def test_a_name_that_cannot_be_shown_reaches_the_command_whole(cli, catalog, days_ago):
    name = "it's\u202e a\\b"
    with days_ago(40):
        table = filled(catalog, count=2)
    theirs = pyiceberg_catalog(catalog).load_table("db.t")  # only another engine makes such a branch
    theirs.manage_snapshots().create_branch(snapshots_of(table)[0].id, name).commit()
    assert words_of(cli("health db").out.splitlines()[-1]) == ["iceberg-orchestrate", "drop", "db.t", "--branch", name]


def test_only_a_branch_that_was_left_long_ago_is_a_finding(cli, catalog, days_ago):
    with days_ago(40):
        table = filled(catalog, count=1)
        table.append([{"id": 1}], branch="my idea")
        table.create_branch("release", retain_last=3)
        table.append([{"id": 2}], branch="release")
    with days_ago(2):
        table.append([{"id": 3}], branch="orchestrate_spark_0123")
        table.append([{"id": 3}], branch="recent")
    table.create_branch("made-today")
    with pytest.raises(AuditFailed) as failure:
        table.append([{"id": 4}], audit=lambda staged: False)
    assert [(branch.name, branch.kind, branch.stale) for branch in table.health().branches] == [
        ("made-today", "other", False),
        ("my idea", "other", True),
        (failure.value.branch, "audit", False),
        ("orchestrate_spark_0123", "spark", True),
        ("recent", "other", False),
        ("release", "other", False),
    ]
    assert [(finding["message"], finding["command"]) for finding in findings(cli)] == [
        (
            "The branch 'my idea' has been idle for 40 days. The limit is 30 days. If nobody needs its rows, drop it.",
            "iceberg-orchestrate drop db.t --branch 'my idea'",
        ),
        (
            "The branch 'orchestrate_spark_0123' is left from a Spark write, and has been idle for 2 days. "
            "The limit is 1 day. If nobody needs its rows, drop it.",
            "iceberg-orchestrate drop db.t --branch orchestrate_spark_0123",
        ),
    ]
    for finding in table.health().findings:
        getattr(table, finding.action)(finding.subject)
    assert list(messages(table)) == ["snapshots"], "what the branches held can now be expired"
    assert rows(pyiceberg_rows(table), "id") == [0]
