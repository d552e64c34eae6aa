"""A multi-asset's tables come from one attempt, and with `published_together` from one commit."""

import dagster as dg
import pytest

from iceberg_orchestrate import AuditFailed, InvalidArgument
from iceberg_orchestrate.dagster import audit_check, iceberg_step, published_together
from tests.dagster_tests.helpers import ids, judged, metadata_of, run

SOURCE = dg.AssetSpec("source")
APPEND = {"write_mode": "append"}


def outs(metadata=None, **options):
    return {name: dg.AssetOut(metadata=metadata, **options) for name in ("head", "lines")}


def both(catalog):
    return [judged(catalog, name) if catalog.table_exists(name) else [] for name in ("db.head", "db.lines")]


@pytest.mark.parametrize("wrap", [lambda function: function, published_together], ids=["one by one", "together"])
def test_a_retry_leaves_the_appends_of_one_attempt(catalog, wrap):
    attempts = []

    @dg.multi_asset(outs=outs(APPEND), retry_policy=dg.RetryPolicy(max_retries=2))
    @wrap
    def extract():
        attempts.append(None)
        for name in ("head", "lines")[:: 1 if len(attempts) % 2 else -1]:
            yield dg.Output(ids(len(attempts)), name)
            if len(attempts) < 3:
                raise ConnectionError

    run(extract)
    assert both(catalog) == [[3], [3]]


@pytest.mark.parametrize("form", ["tuple", "results"])
def test_together_nothing_is_published_or_reported_unless_every_audit_passes(catalog, instance, form):
    value = [1]

    @dg.multi_asset(outs=outs())
    @published_together
    def results():
        return tuple(dg.MaterializeResult(asset_key=key, value=ids(*value)) for key in ("lines", "head"))

    @dg.multi_asset(outs=outs())
    @published_together
    def plain():
        return ids(*value), dg.Output(ids(*value), metadata={"preview_rows": 0})

    @audit_check(asset=dg.AssetKey("lines"))
    def small(staged):
        return staged.to_arrow()["id"][0].as_py() < 100

    extract = plain if form == "tuple" else results
    shown = metadata_of(run(extract, small), extract.op.name)
    assert (both(catalog), shown["iceberg/added_rows"]) == ([[1], [1]], 1)
    value[0] = 666
    result = run(extract, small, raise_on_error=False, instance=instance)
    verdict = instance.event_log_storage.get_asset_check_execution_history(small.check_key, 1)[0].evaluation
    branch = verdict.metadata["iceberg/audit_branch"].value
    assert f"'main' is untouched. The rows are on the branch {branch!r}" in verdict.description
    assert (both(catalog), result.get_asset_materialization_events()) == ([[1], [1]], [])
    with pytest.raises(AuditFailed, match="None of the 2 tables"):
        run(extract, small)


def test_several_outputs_follow_several_tables_only_together(catalog):
    source, other = (catalog.create_table(name, ids().schema) for name in ("db.source", "db.other"))
    ins = {name: dg.AssetIn(metadata={"incremental": True}) for name in ("source", "other")}

    def split(source, other):
        yield dg.Output([source, other], "head")
        if len(other):
            yield dg.Output(other, "lines")

    source.append(ids(1))
    other.append(ids(2))
    specs = SOURCE, dg.AssetSpec("other")
    with pytest.raises(InvalidArgument, match="@published_together"):
        run(*specs, dg.multi_asset(outs=outs(is_required=False), ins=ins)(split))
    asset = dg.multi_asset(outs=outs(is_required=False), ins=ins)(published_together(split))
    for table, number in [(source, 3), (source, 4), (other, 5)]:
        table.append(ids(number))
        run(*specs, asset)
    run(*specs, asset)
    assert both(catalog) == [[1, 2, 3, 4, 5], [2, 5]]


def test_a_stream_commits_its_last_token_with_both_tables(catalog):
    @dg.multi_asset(outs=outs())
    @published_together
    def pages(context):
        step = iceberg_step(context)
        mark = step.checkpoint("api")
        start = mark.value or 0

        def stream():
            yield from (ids(start + n) for n in (1, 2))
            step.consume(mark.advanced_to(start + 2))

        return ids(start), stream()

    run(pages)
    run(pages)
    assert (both(catalog), catalog.table("db.head").checkpoint("api").value) == ([[0, 2], [1, 2, 3, 4]], 4)
