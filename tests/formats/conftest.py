import json
import uuid
from pathlib import Path

import pytest

from iceberg_orchestrate.storage.cache import Cache
from iceberg_orchestrate.storage.locations import local_path


@pytest.fixture(autouse=True)
def no_caches(monkeypatch):
    """These tests are about what the files say, so nothing is remembered from writing them."""
    monkeypatch.setattr(Cache, "get", lambda self, key: None)


@pytest.fixture
def edited(catalog):
    """Gives a table again, as if another engine had changed its metadata document with `change`."""

    def edit(table, change):
        current = Path(local_path(table.metadata_location))
        document = json.loads(current.read_text())
        change(document)
        path = current.with_name(f"09000-{uuid.uuid4()}.metadata.json")
        path.write_text(json.dumps(document))
        catalog.drop_table(table.name)
        return catalog.register_table(table.name, path)

    return edit
