"""One Spark session for all tests, on one SQLite catalog that we open too. Each test has a namespace of its own."""

import uuid

import pytest

from examples.spark_story import our_catalog, start_spark


@pytest.fixture(scope="session")
def lake_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lake")


@pytest.fixture(scope="session")
def lake(lake_folder):
    """Our view of the catalog that is Spark's default one, under the name "lake"."""
    return our_catalog(lake_folder)


@pytest.fixture(scope="session")
def spark(lake_folder):
    with start_spark(lake_folder) as session:
        yield session


@pytest.fixture
def name(lake):
    """A table's name, in a new namespace."""
    namespace = f"n{uuid.uuid4().hex[:8]}"
    lake.create_namespace(namespace)
    return f"{namespace}.t"
