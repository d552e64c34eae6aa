"""Files land in MinIO, late, changed and bad, while two loaders race, are killed, and every table is maintained."""

import contextlib
import itertools
import os
import random
import time

from iceberg_orchestrate import CommitConflict, NewFiles, NoSuchTable, load_catalog
from tests.engines.processes.test_kills import Task
from tests.engines.servers import ACCESS_KEY, REGION, SECRET_KEY
from tests.ingest.landing import SCHEMA
from tests.support import NOW, pyiceberg_rows, rows

KILLS = int(os.environ.get("LANDING_KILLS", 6))


def load(catalog, step, _):
    settings = {"key": ACCESS_KEY, "secret": SECRET_KEY, "client_kwargs": {"region_name": REGION}}
    settings["endpoint_url"] = catalog._backend.properties["s3.endpoint"]
    options = {"on_change": "replace", "file_column": "origin", "bad_rows": "quarantine", "max_files": 3}
    scheme = "s3a" if step % 2 else "s3"
    catalog.table("db.t").append(NewFiles(f"{scheme}://lake/landing/**/*.csv", storage_options=settings, **options))


def maintain(catalog, *_):
    for table in map(catalog.table, catalog.list_tables()):
        with contextlib.suppress(CommitConflict, NoSuchTable):
            table.compact()
        table.expire_snapshots(NOW)


def test_each_good_row_is_in_the_target_once_and_each_bad_row_in_quarantine_once(minio, tmp_path):
    catalog = load_catalog("lake", uri=f"sqlite:///{tmp_path}/c.db", warehouse="s3://lake/tables", **minio.properties)
    table, store, chance = catalog.create_table("db.t", SCHEMA), minio.client(), random.Random(16)
    serial, landed = itertools.count(), {}
    tasks = [Task(catalog, load), Task(catalog, load), Task(catalog, maintain, pause=0.3)]
    try:
        for turn in range(KILLS * 5):
            name = f"landing/{9 - turn // 5 % 10}/{chance.randint(0, 3)}.csv"  # it sorts early, or changes a file
            name = chance.choice(sorted(landed)) if turn % 4 == 3 else name
            forms = chance.choices(["{},1", "{},1", "x{},1", "{},1,ragged"], k=4)
            landed[name] = [form.format(next(serial)) for form in ["{},1", *forms]]
            store.put_object(Bucket="lake", Key=name, Body="\n".join(["id,amount", *landed[name]]).encode())
            time.sleep(chance.uniform(0, 0.4))
            if turn % 5 == 4:
                chance.choice(tasks[:2]).kill_and_restart()
        assert all(task.finish() > 1 for task in tasks)
    finally:
        for task in tasks:
            task.kill()
    load(catalog, 0, None)
    maintain(catalog)
    lines = [(f"s3://lake/{name}", n, text) for name, texts in landed.items() for n, text in enumerate(texts, 2)]
    bad = [line for line in lines if "x" in line[2] or "ragged" in line[2]]
    good = [(int(text.split(",")[0]), file) for file, _, text in set(lines) - set(bad)]
    assert rows(pyiceberg_rows(table), "id", "origin") == sorted(good)
    assert rows(pyiceberg_rows(catalog.table("db.t__quarantine")), "file", "line", "text") == sorted(bad)
    assert rows(pyiceberg_rows(catalog.table("db.t__files")), "file") == sorted({line[0] for line in lines})
