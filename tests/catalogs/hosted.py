"""Stand-ins for hosted catalogs, each acting as its source code or its users' reports say."""

from iceberg_orchestrate.spec.metadata import TableMetadata
from tests.catalogs.loopback import FakeCatalog, error


def updates_in(request):
    return request.json.get("updates", []) if request.method == "POST" else []


def without_refs(request):
    """As Nessie answers to any ref but main."""
    refs = [r.get("ref", "main") for r in request.json.get("requirements", ())]
    if other := next((ref for ref in refs if ref != "main"), None):
        return error(409, "", f"Requirement failed: ref must be 'main', but is '{other}'")
    return None


def one_snapshot_each(request):
    """As Databricks Unity answers."""
    if sum(update["action"] == "add-snapshot" for update in updates_in(request)) > 1:
        return error(409, "CommitFailedException", "Adding multiple snapshots in a single update is not supported.")
    return None


class Nessie(FakeCatalog):
    """It keeps only a table's current snapshot, without its parent. With `says_so`, its configuration gives it away."""

    def __init__(self, warehouse, says_so=True):
        super().__init__(warehouse)
        self.quirk = without_refs
        self.config["overrides"] = {"nessie.is-nessie-catalog": "true"} if says_so else {}
        self.config["endpoints"] = ["GET /v1/{prefix}/namespaces"]

    def _store(self, key, metadata):
        head = metadata.head()
        shown = [{k: v for k, v in head.document.items() if k != "parent-snapshot-id"}] if head else []
        document = metadata.document | {"snapshots": shown, "snapshot-log": metadata.entries("snapshot-log")[-1:]}
        return super()._store(key, TableMetadata(document))
