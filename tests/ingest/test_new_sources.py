"""`loaded_until` counts at each source's first load, and never again."""

import os
from datetime import UTC, datetime

import pytest

from iceberg_orchestrate import NewFiles
from tests.ingest.landing import SCHEMA, Landing, ids

FORMS = ["{root}/{day}", "{root}/{day}/", "{root}/{day}/*.csv", "file://{root}/{day}/**/*.csv", "./{day}/[ab].csv"]


@pytest.mark.parametrize("form", FORMS)
def test_a_second_source_is_adopted_and_a_late_file_of_the_first_is_loaded(catalog, tmp_path, monkeypatch, form):
    landing, table = Landing(tmp_path / "in [old]"), catalog.create_table("db.t", SCHEMA)
    table.append([{"id": 1}, {"id": 2}])
    archived, _ = landing.put("1/a.csv", 1), landing.put("10/a.csv", 2)
    monkeypatch.chdir(landing.folder)

    def load(*days):
        sources = [form.format(root=landing.folder, day=day) for day in days]
        table.append(NewFiles(sources, loaded_until=datetime.now(UTC)))

    load(1)
    os.remove(archived)
    landing.put("1/b.csv", 3)
    load(1, 10)
    assert ids(table) == [1, 2, 3]
