import time
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("tests.catalogs.contract", "tests.catalogs.loopback")


@pytest.fixture
def server(tmp_path):
    from tests.catalogs.loopback import FakeCatalog

    with FakeCatalog(f"file://{tmp_path}/warehouse") as fake:
        yield fake


@pytest.fixture
def clock(monkeypatch):
    """The REST client's time. It moves only when the client waits, or a test sets `now`."""

    def sleep(seconds):
        fake.waits.append(seconds)
        fake.now += seconds

    fake = SimpleNamespace(now=float(int(time.time())), waits=[], sleep=sleep, time=lambda: fake.now)
    for module in ("rest_client", "rest_access"):
        monkeypatch.setattr(f"iceberg_orchestrate.catalog.{module}.time", fake)
    return fake
