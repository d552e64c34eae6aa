"""Turning a Change into a snapshot: its manifests, its manifest list and its summary."""

from __future__ import annotations

import secrets
import uuid
from collections.abc import Hashable, Mapping
from dataclasses import replace

from ..errors import InvalidArgument
from ..run import VERSION
from ..spec.history import FIRST_SNAPSHOT, changes_rows, previous_write_tags
from ..spec.manifests import DATA, Manifest
from ..spec.metadata import MAIN, Ref, Snapshot, TableMetadata, now_ms
from ..spec.types import Json
from ..spec.updates import Update, add_snapshot, remove_ref, set_ref
from ..storage.manifest_reader import read_manifest_list, remember_manifest, remember_manifest_list
from ..storage.manifest_writer import encode_manifest, encode_manifest_list
from ..storage.metadata_files import metadata_folder
from ..version import __version__
from .attempt import Attempt
from .change import Change
from .checkpoints import mirror_updates
from .manifest_layout import lay_out
from .summary import summarize

ENGINE_NAME = "iceberg-orchestrate"
_SUMMARY_VERSION = "1"


def new_snapshot_id() -> int:
    return secrets.randbelow(2**63 - 1) + 1


def require_ref_name(name: str) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InvalidArgument(f"{name!r} cannot name a branch or tag. Give printable text.")


def write_base(metadata: TableMetadata, branch: str) -> Snapshot | None:
    """The snapshot that a write to `branch` builds on. A branch that does not exist yet starts from main."""
    require_ref_name(branch)
    if branch in metadata.refs and metadata.refs[branch].type != "branch":
        raise InvalidArgument(f"{branch!r} is a tag, and a tag cannot be written to. Write to a branch.")
    return metadata.head(branch) or metadata.head(MAIN)


def move_branch(attempt: Attempt, branch: str, snapshot_id: int | None) -> None:
    """Point a branch at a snapshot, and keep its retention settings. A branch without snapshots has no ref."""
    attempt.needs_receipt = True
    attempt.apply([remove_ref(branch) if snapshot_id is None else _moved(attempt.metadata, branch, snapshot_id)])


def _moved(metadata: TableMetadata, branch: str, snapshot_id: int) -> Update:
    ref = metadata.refs.get(branch) or Ref(snapshot_id, "branch")
    return set_ref(branch, replace(ref, snapshot_id=snapshot_id))


def stage_snapshot(
    attempt: Attempt, branch: str, change: Change, snapshot_id: int, tags: Mapping[str, str]
) -> Snapshot:
    """Add the snapshot to the attempt, at the head of `branch`."""
    state = attempt.state
    metadata, version = state.metadata, state.metadata.format_version
    parent = write_base(metadata, branch)
    sequence_number = metadata.last_sequence_number + 1 if version > 1 else 0
    drafts, kept = lay_out(state, read_manifest_list(state, parent), change, snapshot_id)

    folder, commit_id = metadata_folder(metadata), uuid.uuid4()
    files: dict[str, bytes] = {}
    fresh: dict[Hashable, Manifest] = {}
    manifests = []
    for index, draft in enumerate(drafts):
        content = (snapshot_id, version, metadata.spec, draft.content)
        if (manifest := attempt.manifests.get(content)) is None:
            path = f"{folder}/{commit_id}-m{index}.avro"
            manifest, files[path] = encode_manifest(metadata, path, draft.entries, snapshot_id, sequence_number)
            remember_manifest(path, files[path])
            fresh[content] = manifest
        manifests.append(_numbered(manifest, sequence_number))
    manifests += kept
    summary = {"operation": change.operation, **tags, **change.summary, **summarize(state, parent, change)}
    summary |= {"engine-name": ENGINE_NAME, "engine-version": __version__, VERSION: _SUMMARY_VERSION}
    if parent is None:
        summary[FIRST_SNAPSHOT] = "true"
    elif change.keeps_rows or change.is_empty or not changes_rows(parent):
        summary |= previous_write_tags(metadata, parent)
    location = f"{folder}/snap-{snapshot_id}-1-{commit_id}.avro"
    document: Json = {
        **({"sequence-number": sequence_number} if version > 1 else {}),
        "snapshot-id": snapshot_id,
        **({"parent-snapshot-id": parent.id} if parent else {}),
        # Never before its parent, whatever the clocks say: format v1 orders snapshots by time alone.
        "timestamp-ms": max(now_ms(), parent.timestamp_ms + 1 if parent else 0, metadata.document["last-updated-ms"]),
        "summary": summary,
        "manifest-list": location,
        "schema-id": metadata.schema.id,
    }
    if version > 2:
        manifests, assigned = _with_row_ids(manifests, metadata.next_row_id)
        document |= {"first-row-id": metadata.next_row_id, "added-rows": assigned}

    files[location] = encode_manifest_list(version, document, manifests)
    attempt.metadata_files += [location, *(manifest.path for manifest in manifests[: len(drafts)])]
    attempt.content_files |= change.once("added paths", lambda: {file.path for file in change.added})
    for _ in state.storage.overlapped(lambda path: state.storage.write(path, files[path]), files, folder):
        pass
    attempt.manifests.update(fresh)
    remember_manifest_list(location, manifests)

    if branch not in metadata.refs and branch != MAIN:
        attempt.read_refs.add(MAIN)
        attempt.apply(mirror_updates(metadata, branch, parent, MAIN))
    attempt.apply([add_snapshot(document), _moved(metadata, branch, snapshot_id)])
    return Snapshot(document)


def _numbered(manifest: Manifest, sequence_number: int) -> Manifest:
    """A manifest's new entries inherit their sequence number, so the same file serves a later attempt."""
    if manifest.sequence_number == sequence_number:
        return manifest
    only_new = manifest.min_sequence_number == manifest.sequence_number
    least = sequence_number if only_new else manifest.min_sequence_number
    return replace(manifest, sequence_number=sequence_number, min_sequence_number=least)


def _with_row_ids(manifests: list[Manifest], first: int) -> tuple[list[Manifest], int]:
    """Give each data manifest that has none a range of row ids, wide enough for its existing rows too."""
    numbered, following = [], first
    for manifest in manifests:
        if manifest.content == DATA and manifest.first_row_id is None:
            manifest = replace(manifest, first_row_id=following)
            following += (manifest.added_rows or 0) + (manifest.existing_rows or 0)
        numbered.append(manifest)
    return numbered, following - first
