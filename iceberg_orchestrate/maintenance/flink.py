"""What a Flink sink needs of a table in order to commit, or to resume from a checkpoint or savepoint.

A checkpoint names temporary manifests, which list the files that are yet to be committed. On resuming, the sink walks
back from the head of its branch to its own newest snapshot, whose summary says which checkpoints are committed. If
the walk ends early it commits them again, which fails if their manifests are gone, and doubles rows if they are not.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from ..errors import ConfigurationError, CorruptFile, MissingFile
from ..spec.history import ancestry
from ..spec.metadata import Snapshot, TableMetadata, from_ms
from ..storage.avro import open_container
from ..storage.files import FileInfo
from ..storage.metadata_files import metadata_folder
from ..storage.state import TableState
from .words import age_in_words, counted

MAX_IDLE_PROPERTY = "orchestrate.flink.max-idle-ms"

_DEFAULT_MAX_IDLE_MS = 7 * 86_400_000
_JOB, _OPERATOR, _CHECKPOINT = "flink.job-id", "flink.operator-id", "flink.max-committed-checkpoint-id"
# Job, operator, subtask, attempt, checkpoint, a counter, and the dynamic sink's suffix.
_TEMPORARY_MANIFEST = re.compile(r"/([0-9a-f]{32})-([0-9a-f]{32})-\d{5,}-\d+-(\d+)-\d{5,}(?:-[^/]+)?\.avro$")


@dataclass(frozen=True)
class Hold:
    """The history of one branch that its Flink jobs need."""

    branch: str
    depth: int  # in snapshots, from the head
    last_commit: Snapshot  # of the job that needs the most
    is_whole: bool

    @property
    def job(self) -> str:
        return self.last_commit.summary[_JOB]

    def describe(self, metadata: TableMetadata, snapshots: int) -> str:
        job, limit = self.job, age_in_words(timedelta(milliseconds=_max_idle_ms(metadata)))
        need = (
            "writes deletes, and in format version 3 cannot commit once any of the history is expired"
            if self.is_whole
            else f"last committed at {from_ms(self.last_commit.timestamp_ms):%Y-%m-%d %H:%M} UTC, and may resume"
        )
        return (
            f"Kept {counted(snapshots, 'snapshot')} of {self.branch!r} for Flink job {job}, which {need}. That ends "
            f"once it has been idle for {limit}; the table property {MAX_IDLE_PROPERTY} sets how long."
        )


def _max_idle_ms(metadata: TableMetadata) -> int:
    if (limit := metadata.number(MAX_IDLE_PROPERTY, _DEFAULT_MAX_IDLE_MS)) < 0:
        raise ConfigurationError(
            f"The table property {MAX_IDLE_PROPERTY} is negative. Give an age, or 0 to keep nothing for Flink."
        )
    return min(limit, 10**13)


def _is_recent(metadata: TableMetadata, moment_ms: int, now: int) -> bool:
    return max(0, now - moment_ms) < _max_idle_ms(metadata)


def _sink_of(snapshot: Snapshot) -> tuple[str, str | None] | None:
    summary = snapshot.summary
    return (summary[_JOB], summary.get(_OPERATOR)) if _JOB in summary and _CHECKPOINT in summary else None


def holds_of(metadata: TableMetadata, now: int) -> list[Hold]:
    """A snapshot does not say which branch it was committed to, so every branch that has it is held."""
    return [hold for branch in metadata.branches if (hold := _hold_on(metadata, branch, now))]


def _hold_on(metadata: TableMetadata, branch: str, now: int) -> Hold | None:
    history = list(ancestry(metadata, metadata.head(branch)))
    newest: dict[tuple[str, str | None], int] = {}
    deleting = set()
    for depth, snapshot in enumerate(history):
        if sink := _sink_of(snapshot):
            newest.setdefault(sink, depth)
            deleting |= {sink} if snapshot.count("added-delete-files") else set()
    active = {sink: depth for sink, depth in newest.items() if _is_recent(metadata, history[depth].timestamp_ms, now)}
    if not active:
        return None
    # Java checks a new deletion vector against every ancestor, and fails at a missing one. So history that is cut
    # already is not worth keeping. A job on a table with a key may have had only inserts so far.
    if metadata.format_version > 2 and history[-1].parent_id is None:
        is_keyed = metadata.schema.identifier_ids or metadata.flag("write.upsert.enabled", False)
        if depths := [depth for sink, depth in active.items() if is_keyed or sink in deleting]:
            return Hold(branch, len(history), history[min(depths)], True)
    return Hold(branch, max(active.values()) + 1, history[max(active.values())], False)


def uncommitted_files(state: TableState, listing: Sequence[FileInfo], now: int) -> list[str]:
    """The temporary manifests that a checkpoint may still name, and the files that they list.

    Call it before loading the table: Flink deletes a manifest after its commit, so one of the two shows each file.
    """
    metadata = state.metadata
    is_listed = f"{_manifest_folder(metadata)}/".startswith(f"{metadata.location}/")
    manifests = [
        file.location
        for file in (listing if is_listed else _list_manifest_folder(state))
        if _TEMPORARY_MANIFEST.search(file.location) and _is_recent(metadata, file.modified_ms or now, now)
    ]

    def listed_in(location: str) -> list[str]:
        with contextlib.suppress(MissingFile, CorruptFile):  # half a file is in no completed checkpoint
            return [entry["2"]["100"] for entry in open_container(state.storage.read(location), location).records()]
        return []

    parts = state.storage.overlapped(listed_in, manifests, metadata.location)
    return [*manifests, *(path for paths in parts for path in paths)]


def spent_manifests(state: TableState, expired: Iterable[Snapshot]) -> dict[str, int]:
    """With sizes, the committed manifests that are left of sinks whose last snapshot is among `expired`.

    Without them, such a job fails when it is resumed, rather than commit its rows a second time.
    """
    remaining = set(map(_sink_of, state.metadata.snapshots.values()))
    committed: dict[tuple[str, str | None], int] = {}
    for snapshot in expired:
        if (sink := _sink_of(snapshot)) and sink not in remaining:
            committed[sink] = max(committed.get(sink, -1), snapshot.count(_CHECKPOINT))
    return {
        file.location: file.size_bytes
        for file in (_list_manifest_folder(state) if committed else ())
        if (name := _TEMPORARY_MANIFEST.search(file.location)) and int(name[3]) <= committed.get((name[1], name[2]), -1)
    }


def _manifest_folder(metadata: TableMetadata) -> str:
    return (metadata.properties.get("flink.manifests.location") or metadata_folder(metadata)).rstrip("/")


def _list_manifest_folder(state: TableState) -> list[FileInfo]:
    with contextlib.suppress(MissingFile):
        return state.storage.list_files(_manifest_folder(state.metadata))
    return []
