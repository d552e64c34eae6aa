"""What a table's catalog can do. A feature that needs more works another way, or is refused by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..errors import ConfigurationError, UnsupportedFeature
from ..spec.metadata import MAIN
from ..spec.updates import Update
from ..storage.state import TableState

# Each is true or false, on the catalog or on one table. The table's own setting wins.
HISTORY = "orchestrate.history"
REFS = "orchestrate.refs"
LEASES = "orchestrate.leases"


def keeps_history(state: TableState) -> bool:
    """False if the catalog shows only the current snapshot."""
    return _declared(state, HISTORY, default=not _is_nessie(state))


def may_hide_history(state: TableState) -> bool:
    """True also while nothing shows that a server keeps it: before a second write, and after PyIceberg's expiry."""
    snapshots = state.metadata.snapshots
    shows_no_past = len(snapshots) <= 1 and all(snapshot.parent_id is None for snapshot in snapshots.values())
    return not keeps_history(state) or (shows_no_past and state.storage.properties.get("uri", "").startswith("http"))


def is_known_to_hide_history(state: TableState) -> bool:
    """For every table of the catalog, whoever has written it."""
    return state.storage.properties.get(HISTORY, str(not _is_nessie(state))).strip().lower() == "false"


def keeps_refs(state: TableState) -> bool:
    """Whether the table can have tags, and branches other than main. Each would be a second snapshot."""
    return keeps_history(state) and _declared(state, REFS, default=True)


def takes_leases(state: TableState) -> bool:
    return _declared(state, LEASES, default=True) and keeps_refs(state)


def is_s3_tables(settings: Mapping[str, str]) -> bool:
    """By its own endpoint, or through Glue's."""
    warehouse = settings.get("warehouse", "")
    return settings.get("rest.signing-name") == "s3tables" or ":s3tables" in warehouse


def require_history(state: TableState, feature: str, instead: str) -> None:
    if not keeps_history(state):
        raise UnsupportedFeature(
            f"The catalog of {state.name} keeps no history: it shows only the current snapshot, as Nessie does. So "
            f"{feature} cannot work, and nothing was changed. {instead} If it does keep history, set {HISTORY}=true."
        )


def require_ref(state: TableState, name: str) -> None:
    if name != MAIN and not keeps_refs(state):
        raise UnsupportedFeature(
            f"The catalog of {state.name} has no tags and no branches but main, or {REFS} is false, so {name!r} cannot "
            "be made or moved. Nothing was changed. Write to main; an audit works there without a branch."
        )


def require_able(state: TableState, updates: Sequence[Update]) -> None:
    """The last guard before a commit is sent. Nessie answers 200 to the removal of main, and does nothing."""
    added = {update["snapshot"]["snapshot-id"] for update in updates if update["action"] == "add-snapshot"}
    for update in updates:
        if update["action"] == "set-snapshot-ref":  # one that is already there may still be dropped
            require_ref(state, update["ref-name"])
        if update.get("ref-name") == MAIN and update.get("snapshot-id") not in added:
            require_history(state, "moving main to another snapshot", "Use the catalog's own tools for that.")


def _is_nessie(state: TableState) -> bool:
    return state.storage.properties.get("nessie.is-nessie-catalog", "").lower() == "true"


def _declared(state: TableState, key: str, default: bool) -> bool:
    value = state.metadata.properties.get(key) or state.storage.properties.get(key) or str(default)
    if value.strip().lower() not in ("true", "false"):
        raise ConfigurationError(f"The property {key} is {value!r}. Set it to true or false, or remove it.")
    return value.strip().lower() == "true"
