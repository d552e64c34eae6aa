"""The tables that a step reads: whole, at one snapshot, or only what is new."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ..api.table import Table
from ..errors import InvalidArgument, NoSuchSnapshot, require_choice
from ..run import READS, Reads
from ..scan.table_scan import Scan, new_scan
from ..spec.arrow_types import arrow_schema
from ..spec.expressions import Expression, all_of
from ..spec.filter_parser import as_expression
from ..spec.history import last_write_id
from ..spec.metadata import MAIN, TableMetadata
from ..storage.state import TableState
from .slices import Slice, slices_filter


@dataclass(frozen=True)
class Pin:
    """What an upstream step wrote. Both ids are text."""

    snapshot_id: str
    last_write_id: str


@dataclass(frozen=True, eq=False)
class Input:
    table: Table
    _: KW_ONLY
    where: str | Expression | None = None
    columns: Sequence[str] | None = None
    # Asked for by name, so it has to be there.
    branch: str | None = None  # or a tag
    snapshot_id: int | str | None = None
    # Where the host would look otherwise. A branch starts from main with its first write, so until then it is main.
    home_branch: str = MAIN
    pin: Pin | None = None
    slices: Sequence[Slice] = ()
    is_empty: bool = False
    is_intermediate: bool = False  # made by an earlier part of the same asset

    def __post_init__(self) -> None:
        if self.branch is not None and self.snapshot_id is not None:
            raise InvalidArgument(f"The input {self.table.name} has both a branch and a snapshot. Give one of them.")

    def ref_in(self, metadata: TableMetadata) -> str:
        return self.branch or (self.home_branch if self.home_branch in metadata.refs else MAIN)

    def scan(self, state: TableState) -> Scan:
        parts = [slices_filter(self.slices, arrow_schema(state.metadata.schema.fields))] if self.slices else []
        parts += [] if self.where is None else [as_expression(self.where)]
        snapshot_id = self.snapshot_id
        if snapshot_id is None and self.pin and self.branch is None:
            snapshot_id = self._pinned(state, self.pin)
        ref = self.ref_in(state.metadata) if snapshot_id is None else None
        where, limit = all_of(parts) if parts else None, 0 if self.is_empty else None
        return new_scan(state, where, self.columns, snapshot_id, None, ref, limit)

    def _pinned(self, state: TableState, pin: Pin) -> int:
        metadata = state.metadata
        if int(pin.snapshot_id) in metadata.snapshots:
            return int(pin.snapshot_id)
        head = metadata.head(self.ref_in(metadata))
        if head and str(last_write_id(metadata, head)) == pin.last_write_id:
            return head.id  # only maintenance came after it, so the rows are the same
        raise NoSuchSnapshot(
            f"Snapshot {pin.snapshot_id} of {state.name}, which the upstream step wrote, is expired, and the table has "
            "changed since. Run the upstream step again too, or start a new run, which reads the table as it is now."
        )


@dataclass(frozen=True, eq=False)
class Followed:
    """An input of which a step gets only what its outputs have not consumed."""

    source: Input
    reads: Reads = "rows"
    consumer: str | None = None  # by default each output's own step name
    max_rows: int | None = None

    def __post_init__(self) -> None:
        require_choice("kind of incremental read", self.reads, READS)
        if self.source.snapshot_id is not None:
            raise InvalidArgument(
                f"An incremental input cannot be pinned to one snapshot of {self.source.table.name}, since nothing is "
                "ever new there. Read it whole, or follow a branch."
            )
