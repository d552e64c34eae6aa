import gc
import os
import signal
from collections import Counter

import pytest

from iceberg_orchestrate import load_catalog

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
# No library asks a cloud's metadata address for a login, or Google for the kind of a bucket.
os.environ["AWS_EC2_METADATA_DISABLED"] = os.environ["NO_GCE_CHECK"] = "true"
os.environ["AZURE_TOKEN_CREDENTIALS"] = "EnvironmentCredential"
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"

# `make test` hands out files in this order. A slow one that came last would leave the other core idle.
SLOW_FILES = ("test_provider.py",)


def pytest_collection_modifyitems(config, items):
    """The slow files, then those with the most tests. Each file keeps its own order."""
    if not config.getoption("loadscopereorder", default=True):
        counts, ranks = Counter(item.path for item in items), {name: n for n, name in enumerate(SLOW_FILES)}
        items.sort(key=lambda item: (ranks.get(item.path.name, len(ranks)), -counts[item.path], item.path))


@pytest.fixture(autouse=True)
def isolated_home(tmp_path, monkeypatch):
    """No test sees the developer's catalogs: the default one is embedded, in the test's own folder."""
    for name in [name for name in os.environ if name.upper().startswith("PYICEBERG_")]:
        monkeypatch.delenv(name)
    settings = tmp_path / "settings"
    settings.mkdir()
    (settings / ".pyiceberg.yaml").write_text("default-catalog: default\n")
    monkeypatch.setenv("PYICEBERG_HOME", str(settings))
    monkeypatch.setenv("ICEBERG_ORCHESTRATE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def terminable():
    """Dagster gives SIGTERM the handler of SIGINT, which a background job ignores. No later pool could be ended."""
    if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture(scope="module")
def no_garbage():
    """Python 3.11 fails in `ast.parse`, which Hypothesis calls, if a finalizer logs a traceback meanwhile."""
    gc.collect()


@pytest.fixture
def catalog(isolated_home):
    """The embedded catalog, which is also what `load_catalog()` gives anywhere in the test."""
    return load_catalog()
