"""Reading manifest lists and manifests, each at most once while the cache holds it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

from ..errors import CorruptFile
from ..spec.manifests import ADDED, DATA, DELETED, DataFile, Entry, FieldSummary, Manifest
from ..spec.metadata import Snapshot, TableMetadata
from ..spec.types import FLOATS, Primitive
from ..spec.values import NAN, from_bytes
from .avro import decode_container
from .cache import Cache
from .collector import collector_paused
from .locations import is_written_once
from .state import TableState

_LISTS: Cache[Sequence[Manifest]] = Cache(100_000)  # weighed in manifests
_ENTRIES: Cache[Sequence[Entry]] = Cache(1_500_000)  # weighed in columns with statistics: about 350 bytes each

# The ids of each statistics map, its key and its value, in the order of DataFile's fields.
_STATISTICS = [
    (str(number), itemgetter(str(key), str(key + 1)))
    for number, key in ((108, 117), (109, 119), (110, 121), (137, 138), (125, 126), (128, 129))
]
_OPTIONAL_FIELDS = ("131", "132", "135", "140", "142", "143", "144", "145")  # and of the fields after those


def read_manifest_list(state: TableState, snapshot: Snapshot | None) -> Sequence[Manifest]:
    if snapshot is None:
        return ()
    location = snapshot.manifest_list
    if location is None:
        return [_describe_inline(state, snapshot, path) for path in snapshot.document["manifests"]]
    manifests = _LISTS.get(location)
    if manifests is None:
        _, records = decode_container(state.storage.read(location), location)
        with _decoding(location):
            manifests = [_manifest(record, snapshot) for record in records]
        _require_whole_list(location, snapshot, manifests)
        remember_manifest_list(location, manifests)
    return manifests


def read_entries(state: TableState, manifest: Manifest) -> Sequence[Entry]:
    """All of a manifest's entries, with inherited numbers filled in."""
    key = manifest.path, manifest.sequence_number, manifest.snapshot_id, manifest.first_row_id
    entries = _ENTRIES.get(key)
    if entries is None:
        entries = _with_inherited(manifest, _ENTRIES.get(manifest.path) or _decode_entries(state, manifest))
        _remember(manifest.path, key, entries)
    return entries


def _decode_entries(state: TableState, manifest: Manifest) -> Sequence[Entry]:
    data = state.storage.read(manifest.path)
    with _decoding(manifest.path):
        decode = _entry_decoder(state.metadata, manifest.spec_id)
        entries = [decode(record) for record in decode_container(data, manifest.path)[1]]
        counts = (manifest.added_files, manifest.existing_files, manifest.deleted_files)
        if None not in counts and len(entries) < sum(filter(None, counts)):
            raise ValueError(f"it has {len(entries)} entries, fewer than its manifest list says")
    return entries


def read_all_entries(state: TableState, manifests: Iterable[Manifest]) -> Iterator[tuple[Manifest, Sequence[Entry]]]:
    return state.storage.overlapped(lambda m: (m, read_entries(state, m)), manifests, state.metadata.location)


def live_entries(state: TableState, manifests: Iterable[Manifest]) -> Iterator[Entry]:
    for _, entries in read_all_entries(state, (m for m in manifests if m.may_have_live_files)):
        yield from (entry for entry in entries if entry.status != DELETED)


def decode_files(metadata: TableMetadata, data: bytes) -> tuple[DataFile, ...]:
    """The reverse of `encode_files`."""
    if not data:
        return ()
    header, records = decode_container(data, "A worker's list of files")
    decode = _entry_decoder(metadata, int(header["partition-spec-id"]))
    return tuple(decode(record).file for record in records)


def remember_manifest_list(location: str, manifests: Sequence[Manifest]) -> None:
    if is_written_once(location):
        _LISTS.put(location, manifests, len(manifests) + 1)


def remember_entries(path: str, entries: Sequence[Entry]) -> None:
    """A new manifest's entries as they were written, whichever manifest list comes to name it."""
    _remember(path, path, entries)


def _remember(path: str, key: Hashable, entries: Sequence[Entry]) -> None:
    if is_written_once(path):
        _ENTRIES.put(key, entries, sum(len(e.file.column_sizes) + 3 for e in entries) + 1)


def _with_inherited(manifest: Manifest, entries: Sequence[Entry]) -> Sequence[Entry]:
    """Fill in what the entries inherit from the manifest's row in the list."""
    filled = []
    next_row_id = manifest.first_row_id if manifest.content == DATA else None
    for status, snapshot_id, sequence_number, file_sequence_number, file in entries:
        if next_row_id is not None and file.first_row_id is None and status != DELETED:
            file = file._replace(first_row_id=next_row_id)
            next_row_id += file.record_count
        inherits = status == ADDED or manifest.sequence_number == 0
        if sequence_number is None:
            sequence_number = manifest.sequence_number if inherits else 0
        if file_sequence_number is None and inherits:
            file_sequence_number = manifest.sequence_number
        filled.append(Entry(status, snapshot_id or manifest.snapshot_id, sequence_number, file_sequence_number, file))
    return filled


@contextmanager
def _decoding(location: str) -> Iterator[None]:
    try:
        with collector_paused():
            yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"field {error} is missing" if isinstance(error, KeyError) else error
        raise CorruptFile(f"{location} is not a valid manifest file: {problem}. Restore it, or roll back.") from None


def _require_whole_list(location: str, snapshot: Snapshot, manifests: Sequence[Manifest]) -> None:
    """An Avro file that is cut right after its header is valid and empty. It must not read as an empty table."""
    if not manifests and snapshot.count("total-data-files") > 0:
        raise CorruptFile(f"{location} lists no manifest, though its snapshot has files. Restore it, or roll back.")


def _manifest(record: Any, snapshot: Snapshot) -> Manifest:
    get = record.get
    summaries = get("507")
    return Manifest(
        path=record["500"],
        length=record["501"],
        spec_id=record["502"],
        content=get("517") or DATA,
        sequence_number=get("515") or 0,
        min_sequence_number=get("516") or 0,
        snapshot_id=get("503") or snapshot.id,
        added_files=get("504"),
        existing_files=get("505"),
        deleted_files=get("506"),
        added_rows=get("512"),
        existing_rows=get("513"),
        deleted_rows=get("514"),
        partitions=None if summaries is None else tuple(map(_field_summary, summaries)),
        key_metadata=get("519"),
        first_row_id=get("520"),
    )


def _field_summary(record: Any) -> FieldSummary:
    return FieldSummary(record["509"], record.get("518"), record["510"], record["511"])


def _describe_inline(state: TableState, snapshot: Snapshot, path: str) -> Manifest:
    """Format v1 may name manifests in the snapshot itself, and say nothing about them."""
    data = state.storage.read(path)
    header, _ = decode_container(data, path)
    return Manifest(
        path, len(data), int(header.get("partition-spec-id", state.metadata.spec.id)), DATA, 0, 0, snapshot.id
    )


def _entry_decoder(metadata: TableMetadata, spec_id: int) -> Callable[[Any], Entry]:
    spec = metadata.specs[spec_id]
    members = [(str(f.id), kind) for f, kind in zip(spec.fields, metadata.partition_types(spec), strict=True)]

    def decode(record: Any) -> Entry:
        file = record["2"]
        get, values = file.get, file["102"]
        in_order = list(values.values())
        partition = tuple(
            _partition_value(kind, values[name] if name in values else in_order[index])
            for index, (name, kind) in enumerate(members)
        )
        head = file["100"], file["101"].upper(), spec_id, partition, file["103"], file["104"], get("134") or DATA
        statistics = [dict(map(pair, get(name) or ())) for name, pair in _STATISTICS]
        data_file = DataFile._make((*head, *statistics, *map(get, _OPTIONAL_FIELDS)))
        return Entry(record["0"], record["1"], record.get("3"), record.get("4"), data_file)

    return decode


def _partition_value(kind: Primitive, value: Any) -> Any:
    if value is None:
        return None
    if kind.name == "decimal":
        return from_bytes(kind, value)
    if kind.name == "uuid" and isinstance(value, str):
        return bytes.fromhex(value.replace("-", ""))
    return NAN if kind.name in FLOATS and value != value else value
