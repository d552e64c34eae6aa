"""A commit is (requirements, updates), in the JSON form of the REST protocol: deriving, checking and applying them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from ..errors import CommitConflict
from .metadata import MAIN, Ref, TableMetadata, now_ms, require_types_supported, with_derived_keys
from .partitioning import PartitionSpec, SortOrder
from .types import Json, Schema

Update: TypeAlias = Json
Requirement: TypeAlias = Json

# For each setter: the key of the update, and the key of the metadata that it sets.
_SETTERS = {
    "set-current-schema": ("schema-id", "current-schema-id"),
    "set-default-spec": ("spec-id", "default-spec-id"),
    "set-default-sort-order": ("sort-order-id", "default-sort-order-id"),
    "upgrade-format-version": ("format-version", "format-version"),
}
# For each requirement but the one on refs: the key of the requirement, and the key of the metadata that it pins.
_PINS = {
    "assert-table-uuid": ("uuid", "table-uuid"),
    "assert-last-assigned-field-id": ("last-assigned-field-id", "last-column-id"),
    "assert-current-schema-id": ("current-schema-id", "current-schema-id"),
    "assert-last-assigned-partition-id": ("last-assigned-partition-id", "last-partition-id"),
    "assert-default-spec-id": ("default-spec-id", "default-spec-id"),
    "assert-default-sort-order-id": ("default-sort-order-id", "default-sort-order-id"),
}
_NEEDS = {
    "add-schema": ("assert-last-assigned-field-id", "assert-current-schema-id"),
    # A partition field that came between may have the name of one of the columns, which Java cannot load.
    "set-current-schema": ("assert-current-schema-id", "assert-last-assigned-partition-id"),
    "add-spec": ("assert-last-assigned-partition-id", "assert-current-schema-id", "assert-default-spec-id"),
    "set-default-spec": ("assert-default-spec-id",),
    "add-sort-order": ("assert-current-schema-id", "assert-default-sort-order-id"),
    "set-default-sort-order": ("assert-default-sort-order-id",),
}
_LAST_ADDED = -1  # in a setter: the schema, spec or order that this commit added


def add_snapshot(snapshot: Json) -> Update:
    return {"action": "add-snapshot", "snapshot": snapshot}


def set_ref(name: str, ref: Ref) -> Update:
    return {"action": "set-snapshot-ref", "ref-name": name, **ref.to_json()}


def remove_ref(name: str) -> Update:
    return {"action": "remove-snapshot-ref", "ref-name": name}


def remove_snapshots(ids: Iterable[int]) -> Update:
    return {"action": "remove-snapshots", "snapshot-ids": sorted(ids)}


def set_statistics(file: Json) -> Update:
    """The protocol has deprecated the outer id, which Java still sends and older servers require."""
    return {"action": "set-statistics", "snapshot-id": file["snapshot-id"], "statistics": file}


def upgrade_format(version: int) -> Update:
    return {"action": "upgrade-format-version", "format-version": version}


def change_properties(metadata: TableMetadata, wanted: Mapping[str, str | None]) -> list[Update]:
    """The updates that give each property its wanted value; None removes it."""
    changed = {key: value for key, value in wanted.items() if metadata.properties.get(key) != value}
    updates: list[Update] = []
    if values := {key: value for key, value in changed.items() if value is not None}:
        updates.append({"action": "set-properties", "updates": values})
    if removals := [key for key, value in changed.items() if value is None]:
        updates.append({"action": "remove-properties", "removals": removals})
    return updates


def change_schema(metadata: TableMetadata, schema: Schema) -> list[Update]:
    require_types_supported(schema, metadata.format_version)
    added = {"action": "add-schema", "last-column-id": max(metadata.last_column_id, *schema.by_id)}
    return _switch(metadata.schemas, metadata.schema, schema, added, "schema", "schema-id", "set-current-schema")


def change_spec(metadata: TableMetadata, spec: PartitionSpec) -> list[Update]:
    return _switch(metadata.specs, metadata.spec, spec, {"action": "add-spec"}, "spec", "spec-id", "set-default-spec")


def change_sort_order(metadata: TableMetadata, order: SortOrder) -> list[Update]:
    listed = {d["order-id"]: metadata.sort_orders[d["order-id"]] for d in metadata.entries("sort-orders")}
    added = {"action": "add-sort-order"}
    updates = _switch(listed, metadata.sort_order, order, added, "sort-order", "order-id", "set-default-sort-order")
    if len(updates) == 2 and not order.fields:
        updates[0]["sort-order"]["order-id"] = 0  # reserved for "unsorted"
    return updates


def _switch(
    known: Mapping[int, Schema | PartitionSpec | SortOrder],
    current: object,
    wanted: Schema | PartitionSpec | SortOrder,
    added: Update,
    payload: str,
    id_key: str,
    setter: str,
) -> list[Update]:
    if wanted == current:
        return []
    existing = next((number for number, value in known.items() if value == wanted), None)
    switch = {"action": setter, _SETTERS[setter][0]: _LAST_ADDED if existing is None else existing}
    if existing is not None:
        return [switch]
    return [added | {payload: wanted.to_json() | {id_key: max(known, default=0) + 1}}, switch]


def requirements_for(
    base: TableMetadata, updates: Sequence[Update], read_refs: Iterable[str] = ()
) -> list[Requirement]:
    """What must still hold for `updates` to mean what they meant on `base`."""
    kinds = {"assert-table-uuid"} if base.uuid else set()
    refs = set(read_refs)
    for update in updates:
        kinds.update(_NEEDS.get(update["action"], ()))
        if "ref-name" in update:
            refs.add(update["ref-name"])
        if update["action"] == "remove-snapshots":  # a ref that moved may need what is being removed
            refs.update(base.refs)
    pins = [{"type": kind, _PINS[kind][0]: base.document[_PINS[kind][1]]} for kind in sorted(kinds)]
    return pins + [{"type": "assert-ref-snapshot-id", "ref": r, "snapshot-id": _target(base, r)} for r in sorted(refs)]


def check_requirements(metadata: TableMetadata, requirements: Iterable[Requirement]) -> None:
    for requirement in requirements:
        if requirement["type"] in _PINS:
            key, what = _PINS[requirement["type"]]
            expected, actual = requirement[key], metadata.document.get(what)
        else:
            what = f"ref {requirement['ref']!r}"
            expected, actual = requirement["snapshot-id"], _target(metadata, requirement["ref"])
        if expected != actual:
            raise CommitConflict(f"The table's {what} changed from {expected} to {actual}. Try again.")


def _target(metadata: TableMetadata, ref: str) -> int | None:
    return metadata.refs[ref].snapshot_id if ref in metadata.refs else None


def apply_updates(base: TableMetadata, updates: Sequence[Update]) -> TableMetadata:
    if not updates:
        return base
    document = dict(base.document)
    # Java refuses logs that run backward, so a slow clock must not show.
    stamps = [u["snapshot"]["timestamp-ms"] for u in updates if u["action"] == "add-snapshot"]
    document["last-updated-ms"] = max([*(stamps or [now_ms()]), document.get("last-updated-ms", 0)])
    last_added: dict[str, int] = {}
    for update in updates:
        _apply(document, update, last_added)
    main = document["refs"].get(MAIN)
    if main and main["snapshot-id"] != _target(base, MAIN):
        # One entry for the whole commit: snapshots that it passes through were never current.
        entry = {"timestamp-ms": document["last-updated-ms"], "snapshot-id": main["snapshot-id"]}
        _append(document, "snapshot-log", entry)
    metadata = TableMetadata(with_derived_keys(document))
    for key, parsed in (("schemas", "schemas"), ("partition-specs", "specs"), ("sort-orders", "sort_orders")):
        if document[key] is base.document[key]:  # share what is already parsed
            vars(metadata)[parsed] = getattr(base, parsed)
    return metadata


def _apply(document: Json, update: Update, last_added: dict[str, int]) -> None:
    match update["action"]:
        case "add-snapshot":
            _add_snapshot(document, update["snapshot"])
        case "set-snapshot-ref":
            name = update["ref-name"]
            unknown = {k: v for k, v in document["refs"].get(name, {}).items() if k.replace("-", "_") not in _REF_KEYS}
            document["refs"] = document["refs"] | {name: unknown | Ref.from_json(update).to_json()}
        case "remove-snapshot-ref":
            document["refs"] = {name: ref for name, ref in document["refs"].items() if name != update["ref-name"]}
        case "remove-snapshots":
            _remove_snapshots(document, set(update["snapshot-ids"]))
        case "set-statistics":
            others = (file for file in document.get("statistics") or () if file["snapshot-id"] != update["snapshot-id"])
            document["statistics"] = [*others, update["statistics"]]
        case "set-properties":
            document["properties"] = (document.get("properties") or {}) | update["updates"]
        case "remove-properties":
            document["properties"] = {k: v for k, v in document["properties"].items() if k not in update["removals"]}
        case "add-schema":
            _append(document, "schemas", update["schema"])
            document["last-column-id"] = max(document["last-column-id"], update["last-column-id"])
            last_added["set-current-schema"] = update["schema"]["schema-id"]
        case "add-spec":
            _append(document, "partition-specs", update["spec"])
            ids = [field["field-id"] for field in update["spec"]["fields"]]
            document["last-partition-id"] = max([document["last-partition-id"], *ids])
            last_added["set-default-spec"] = update["spec"]["spec-id"]
        case "add-sort-order":
            _append(document, "sort-orders", update["sort-order"])
            last_added["set-default-sort-order"] = update["sort-order"]["order-id"]
        case action:
            key, target = _SETTERS[action]
            document[target] = last_added[action] if update[key] == _LAST_ADDED else update[key]
            if action == "upgrade-format-version":
                document.setdefault("last-sequence-number", 0)
                if update[key] >= 3:
                    document.setdefault("next-row-id", 0)


_REF_KEYS = frozenset(Ref.__dataclass_fields__)


def _append(document: Json, key: str, entry: Json) -> None:
    document[key] = [*(document.get(key) or ()), entry]


def _add_snapshot(document: Json, snapshot: Json) -> None:
    _append(document, "snapshots", snapshot)
    if document["format-version"] > 1:
        document["last-sequence-number"] = snapshot["sequence-number"]
    if document["format-version"] > 2:
        document["next-row-id"] = snapshot["first-row-id"] + snapshot["added-rows"]


def _remove_snapshots(document: Json, ids: set[int]) -> None:
    for key in ("snapshots", "statistics", "partition-statistics"):
        if document.get(key):
            document[key] = [entry for entry in document[key] if entry["snapshot-id"] not in ids]
    document["refs"] = {name: ref for name, ref in document["refs"].items() if ref["snapshot-id"] not in ids}
    # Time travel into a gap would find the wrong snapshot, so the log starts after the last gap.
    kept = {snapshot["snapshot-id"] for snapshot in document["snapshots"]}
    log = document.get("snapshot-log") or []
    gaps = [index for index, entry in enumerate(log) if entry["snapshot-id"] not in kept]
    document["snapshot-log"] = log[gaps[-1] + 1 :] if gaps else log


def took_effect(base: TableMetadata, updates: Sequence[Update], current: TableMetadata) -> bool:
    """Whether a commit whose answer was lost shows in the table."""
    if added := [update["snapshot"] for update in updates if update["action"] == "add-snapshot"]:
        # Attempts share a snapshot id; the manifest list tells them apart.
        found = (current.snapshots.get(snapshot["snapshot-id"]) for snapshot in added)
        return any(f and f.manifest_list == mine["manifest-list"] for f, mine in zip(found, added, strict=True))
    wanted = apply_updates(base, updates)
    properties = {key for update in updates for key in update.get("updates") or update.get("removals") or ()}
    removed = {number for update in updates for number in update.get("snapshot-ids", ())}
    described = {file["snapshot-id"] for file in current.entries("statistics")}
    return (
        all(current.refs.get(u["ref-name"]) == wanted.refs.get(u["ref-name"]) for u in updates if "ref-name" in u)
        and all(current.properties.get(key) == wanted.properties.get(key) for key in properties)
        and removed.isdisjoint(current.snapshots)
        and all(update["snapshot-id"] in described for update in updates if "statistics" in update)
        and all(
            getattr(wanted, part) in (getattr(base, part), getattr(current, part))
            for part in ("schema", "spec", "sort_order", "format_version")
        )
    )


def cannot_land(base: TableMetadata, updates: Sequence[Update], current: TableMetadata) -> bool:
    """Whether a commit that does not show in the table is proven never to have happened, and never to happen."""
    first = next((update["snapshot"] for update in updates if update["action"] == "add-snapshot"), None)
    if first is None or base.format_version == 1:
        return False
    return any(s.sequence_number == first["sequence-number"] for s in current.snapshots.values())


def may_have_expired(base: TableMetadata, updates: Sequence[Update], current: TableMetadata) -> bool:
    """Whether the commit's snapshot could have been added and then expired, which would hide it from `took_effect`."""
    first = next((update["snapshot"] for update in updates if update["action"] == "add-snapshot"), None)
    if first is None or cannot_land(base, updates, current):
        return False
    if base.format_version > 1:
        return bool(current.last_sequence_number >= first["sequence-number"])
    new = [s for s in current.snapshots.values() if s.id not in base.snapshots]
    return any(s.parent_id is not None and s.parent_id not in current.snapshots for s in new)
