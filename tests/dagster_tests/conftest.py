import dagster as dg
import pytest


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as ephemeral:
        yield ephemeral


@pytest.fixture(scope="session")
def stored_instance(tmp_path_factory):
    """For what Dagster does only with an instance on disk. It is slow to make, so tests share it."""
    with dg.DagsterInstance.local_temp(str(tmp_path_factory.mktemp("dagster"))) as stored:
        yield stored
