import pytest

from tests.engines import servers


@pytest.fixture(scope="module")
def postgres():
    with servers.postgres("timezone=America/New_York") as uri:
        yield uri
