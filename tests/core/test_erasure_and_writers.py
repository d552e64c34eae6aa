"""What must not bring an erased row back, or let one pass unseen."""

import pyarrow as pa
import pytest

from iceberg_orchestrate import AuditFailed, HistoryExpired, Run, UnsafeOperation
from tests.support import pyiceberg_rows, rows

SCHEMA = pa.schema([("id", pa.int64()), ("email", pa.string())])
PEOPLE = [{"id": 1, "email": "zoe@example.org"}, {"id": 2, "email": "old@example.org"}]
ZOE = "email = 'zoe@example.org'"
WRITES = {
    "append": lambda table, **how: table.append(PEOPLE, **how),
    "overwrite": lambda table, **how: table.overwrite(PEOPLE, **how),
    "merge": lambda table, **how: table.merge(PEOPLE, "id", **how),
}


@pytest.fixture
def table(catalog):
    return catalog.create_table("db.t", SCHEMA)


@pytest.mark.parametrize("branch", ["main", "staging"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_retry_from_before_the_erasure_writes_nothing(table, write, branch):
    write(table, run=Run("r"), branch=branch)
    table.update({"email": "new@example.org"}, "id = 2", branch=branch)
    table.erase(ZOE)
    for target in dict.fromkeys([branch, "main"]):
        if target != branch:
            table.publish(branch)
        with pytest.raises(HistoryExpired, match="before an erasure"):
            write(table, run=Run("r"), branch=target)
        assert rows(table.scan(ref=target)) == [(2, "new@example.org")]


def test_a_re_run_goes_by_its_mode_and_a_failed_audit_may_be_tried_again(table):
    table.append(PEOPLE, run=Run("staged"), branch="staging")
    table.merge(PEOPLE, "id", run=Run("merge"))
    with pytest.raises(AuditFailed):
        table.append([{"id": 3}], run=Run("audited"), audit=lambda scan: False)
    table.erase(ZOE)
    with pytest.raises(HistoryExpired):
        table.append(PEOPLE, run=Run("staged", generation=1), branch="staging")
    table.merge([{"id": 4}], "id", run=Run("merge", generation=1))
    table.append([{"id": 3}], run=Run("audited"), audit=lambda scan: True)
    assert rows(pyiceberg_rows(table), "id") == [2, 3, 4]


def test_a_first_batch_on_its_way_holds_the_erasure(catalog, table):
    table.append(PEOPLE)
    copy = catalog.create_table("db.copy", SCHEMA)
    batch = table.consumer("c", into=copy).poll()
    read = batch.to_arrow()
    with pytest.raises(UnsafeOperation, match="'c' into db.copy, which has yet to commit its first batch"):
        catalog.erase("db", ZOE)
    copy.append(read, consumed=batch)
    assert all(result.complete for result in catalog.erase("db", ZOE))
    assert rows(copy, "id") == [2]


def test_one_side_of_an_or_is_erased_in_a_companion_and_reported_in_another_table(catalog):
    table = catalog.create_table("db.t", SCHEMA.append(pa.field("lsn", pa.int64())))
    table.merge([PEOPLE[0] | {"lsn": 1}], "email", order_by="lsn", delete_when="id = 1")
    others = {"db.cased": ("ID", "Email"), "db.mails": ("n", "email"), "db.unrelated": ("email", "n")}
    for name, columns in others.items():
        kinds = pa.schema((column, pa.int64() if column in ("n", "ID") else pa.string()) for column in columns)
        catalog.create_table(name, kinds).append(
            [{"email": PEOPLE[name == "db.unrelated"]["email"]}] * ("n" in columns)
        )
    results = {result.table: result for result in catalog.erase("db", f"{ZOE} or id = 1")}
    assert results["db.t"].companions[0].erased_rows == 1
    assert [name for name, result in results.items() if not result.complete] == ["db.cased", "db.mails"]
    assert catalog.table("db.mails").scan().count() == 1 and "zoe" not in str(results)
