"""Each server starts when a module first needs it, and stops with that module."""

import pytest

from tests.engines import servers

pytest.register_assert_rewrite("tests.catalogs.contract", "tests.catalogs.loopback")


@pytest.fixture(scope="module")
def minio():
    with servers.minio() as server:
        yield server


@pytest.fixture(scope="module")
def postgres():
    with servers.postgres() as uri:
        yield uri


@pytest.fixture(scope="module")
def rest_server():
    with servers.rest_server() as uri:
        yield uri


@pytest.fixture(scope="module")
def moto():
    with servers.moto() as server:
        yield server
