"""Merges and updates. tests/engines/hosts has what Airflow shares with the other hosts."""

from datetime import date

import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidArgument, col
from iceberg_orchestrate.airflow import IcebergWriteOperator
from iceberg_orchestrate.airflow.compat import task
from iceberg_orchestrate.airflow.rows import IcebergUpdateOperator
from tests.airflow_tests.inside.harness import dies_on_try, judged, new_dag, run

REGIONS = pa.schema({"id": pa.int64(), "region": pa.string()})


def test_mistakes_show_when_the_dag_is_parsed():
    plain = {"task_id": "t", "table": "db.t", "python_callable": list, "on": "id"}
    for options, message in [
        ({"history": True}, "Name exactly one"),
        ({"history": "always", "order_by": "lsn"}, "neither true nor false"),
        ({"track": ["v"]}, "Use history=True"),
        ({"order_by": "lsn", "exclude": ["lsn"]}, "Leave it out of exclude"),
        ({"order_by": 1}, "does not name columns"),
        ({"delete_when": True}, "is not a filter"),
        ({"mode": "append", "delete_missing": True}, "Use mode='merge'"),
        ({"other_tables": {"db.u": {"orderby": "lsn"}}}, "Did you mean 'order_by'"),
        ({"other_tables": {"db.u": {"history": True}}}, "Name exactly one"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            IcebergWriteOperator(**plain, **options)
    assert IcebergWriteOperator(**plain, history="{{ params.h }}", track="v", delete_when=col("op") == "d").track == "v"


def test_files_have_excluded_columns_and_blank_deletes_and_lack_the_history(catalog, tmp_path):
    columns = [{"name": name, "type": "long", "required": True} for name in ("id", "lsn", "n")]
    with new_dag() as dag:
        IcebergWriteOperator(
            task_id="load",
            table="db.t",
            source=str(tmp_path / "feed.csv"),
            schema=columns,
            on="id",
            order_by="lsn",
            delete_when="op = :op",
            parameters={"op": "{{ \"d' or op <> '\" }}"},
            exclude="op",
            history="{{ 1 == 1 }}",
            delete_missing="{{ 1 == 2 }}",
        )
    for lines in ("1,1,10,c\n2,1,20,c\n3,2,,d' or op <> '\n", "1,2,,d' or op <> '\n3,1,30,c\n"):
        (tmp_path / "feed.csv").write_text(f"id,lsn,n,op\n{lines}")
        assert run(dag).state == "success"
    assert judged(catalog.table("db.t")) == [(1, 1, 10, 1, 2), (2, 1, 20, 1, None), (3, 1, 30, 1, 2)]


def test_the_decorator_merges_into_several_tables(catalog):
    for name in ("db.t", "db.u"):
        catalog.create_table(name, REGIONS).append([{"id": 1, "region": "eu"}, {"id": 2, "region": "us"}])
    with new_dag() as dag:

        @task.iceberg(
            table="db.t",
            on="id",
            delete_missing="region = :region",
            parameters={"region": "eu"},
            other_tables={"db.u": {"on": "id", "delete_when": "gone = true", "exclude": "gone"}},
        )
        def both():
            return {"db.t": [{"id": 3, "region": "eu"}], "db.u": [{"id": 2, "gone": True}]}

        both()
    run(dag)
    assert [judged(catalog.table(name), "id") for name in ("db.t", "db.u")] == [[2, 3], [1]]


def test_mapped_extracts_never_delete_each_others_rows(catalog):
    names = ("own", "whole", "overlapping")
    for name in names:
        catalog.create_table(f"db.{name}", REGIONS).append([{"id": 0, "region": "eu"}])
    items = [
        {"op_args": [[{"id": number, "region": region}]], "parameters": {"region": region}}
        for number, region in enumerate(["eu", "us"], 1)
    ]
    with new_dag() as dag:
        for name, scope in zip(names, ["region = :region", "{{ true }}", "region = :region or id > 0"], strict=True):
            IcebergWriteOperator.partial(
                task_id=name,
                table=f"db.{name}",
                python_callable=lambda rows: rows,
                on="id",
                delete_missing=scope,
                retries=int(name == "overlapping"),
            ).expand_kwargs(items)
    done = run(dag)
    assert (done.states("own"), judged(catalog.table("db.own"), "id")) == (["success"] * 2, [1, 2])
    assert "its own filter as delete_missing=" in done.error("whole", InvalidArgument)
    assert judged(catalog.table("db.whole"), "id") == [0]
    assert "would replace the rows" in done.error("overlapping", InvalidArgument)
    winner = done.states("overlapping").index("success") + 1
    assert [number for number in judged(catalog.table("db.overlapping"), "id") if number] == [winner]


def test_an_update_reads_rendered_values_and_happens_once(catalog):
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64(), "closed": pa.date32()}))
    table.append([{"id": 1}, {"id": 2}])
    with new_dag() as dag:
        IcebergUpdateOperator(
            task_id="update",
            table="db.t",
            values={"closed": "2026-03-0{{ 1 + 1 }}"},
            where="id >= :least",
            parameters={"least": "{{ 2 }}"},
            retries=1,
            post_execute=dies_on_try(1, then=lambda: table.append([{"id": 3}])),
        )
    outcome = run(dag).xcom("update")
    assert (outcome["updated_rows"], outcome["skipped"]) == (1, True)
    assert judged(table) == [(1, None), (2, date(2026, 3, 2)), (3, None)]
