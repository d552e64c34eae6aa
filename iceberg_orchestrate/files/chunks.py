"""What the readers of untyped formats hand on, and the limits that they share."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ..errors import Remedy, Setting, UnreadableFile

MAX_RECORD_BYTES = 16 << 20
MAX_NESTING = 64
MAX_COLUMNS = 10_000

log = logging.getLogger("iceberg_orchestrate.files")
# A record passes by the filters of its logger's parents, and that is where a host rewords its remedy.
log.addFilter(logging.getLogger("iceberg_orchestrate"))

CORRECT_OR_NULL = Remedy("Correct it, or add it to {}.", Setting("null_values"))

# An Arrow array of CSV text or of JSON values, or a list of JSON or Excel values. In a list a number is the bytes
# of its literal, with a point for the decimal mark, so that no digit is lost before the column's type is known.
Cells: TypeAlias = "pa.Array | list[Any]"
Indices: TypeAlias = npt.NDArray[np.int64]
# Moves the rows with bad values to `Chunk.bad`. A reader that is given one sets malformed rows aside too.
Screen: TypeAlias = "Callable[[Chunk], Chunk]"


class Fault(NamedTuple):
    """A row that is set aside."""

    line: int
    text: str
    reason: str


@dataclass(frozen=True)
class Header:
    line: int  # data starts after the row on this line
    names: list[str]
    unnamed: frozenset[str] = frozenset()  # columns without a name, which exist only if they hold something
    below_title: bool = False  # lines above it were passed over without the caller's word


@dataclass(frozen=True)
class Chunk:
    columns: dict[str, Cells]
    rows: int
    place: Callable[[int], str]  # the file and line of a row; may be slow, since only messages need it
    memory: int  # about how many bytes it holds
    delimiter: str | None = None
    header: Header = Header(0, [])
    # Where Arrow has parsed JSON values: the same columns as lists, and whether a double may have lost digits.
    as_written: Callable[[], dict[str, Cells]] | None = None
    rounded: bool = False
    records: Callable[[], list[dict[str, Any]]] | None = None  # JSON's objects, which show the keys that each has
    source: Callable[[Indices], list[tuple[int, str]]] | None = None  # the line and the text of these rows
    bad: tuple[Fault, ...] = ()  # rows that are not among its columns
    # Columns that a screen has converted, each with a test of whether the file would be read that way.
    converted: Mapping[str, tuple[pa.Array, Callable[[Any], bool]]] = field(default_factory=dict)


class Misfit(ValueError):
    """Some value cannot be read as asked. The text ends a sentence that starts with the value."""

    path: tuple[str, ...] = ()
    value: Any = None

    def __init__(self, problem: str = "", remedy: Remedy | None = None, where: pa.Array | None = None) -> None:
        """`where` is true for values that certainly have this problem."""
        super().__init__(problem)
        self.remedy, self.where = remedy, where


def by_key(objects: list[Any]) -> dict[str, list[Any]]:
    """The values of each key, with None where an object lacks it or is None."""
    objects = [item or {} for item in objects]
    keys = dict.fromkeys(chain.from_iterable(objects))
    return {key: list(map(dict.get, objects, repeat(key))) for key in keys}


def taken(cells: Cells, rows: Indices) -> Cells:
    return [cells[row] for row in rows.tolist()] if isinstance(cells, list) else cells.take(rows)


def without_rows(chunk: Chunk, reasons: Mapping[int, str]) -> Chunk:
    """The chunk with these rows set aside."""
    if not reasons:
        return chunk
    source, records, place = chunk.source, chunk.records, chunk.place
    assert source
    rows = np.array(list(reasons), np.int64)
    kept = np.delete(np.arange(chunk.rows), rows)
    bad = [Fault(*found, reason) for found, reason in zip(source(rows), reasons.values(), strict=True)]

    def kept_records() -> list[dict[str, Any]]:
        found = records() if records else []
        return [found[row] for row in kept.tolist()]

    def as_written() -> dict[str, Cells]:
        return dict(by_key(kept_records()))

    is_parsed = bool(chunk.as_written)
    is_of_records = records and not is_parsed  # then the keys that only bad rows have must go with them
    return replace(
        chunk,
        columns=as_written() if is_of_records else {name: taken(cells, kept) for name, cells in chunk.columns.items()},
        rows=len(kept),
        place=lambda index: place(int(kept[index])),
        as_written=cache(as_written) if is_parsed else None,
        records=kept_records if records else None,
        source=lambda wanted: source(kept[wanted]),
        bad=(*chunk.bad, *bad),
        converted={name: (column.take(kept), holds) for name, (column, holds) in chunk.converted.items()},
    )


def printable(text: str) -> str:
    """With each byte that could not be decoded written as \\xff is."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def read_ahead(chunks: Generator[Chunk]) -> Generator[Chunk]:
    """Split the next chunk while the caller works on this one. Arrow releases the GIL for both."""
    with closing(chunks), ThreadPoolExecutor(1, "read-files") as pool:
        coming = pool.submit(next, chunks, None)
        while (chunk := coming.result()) is not None:
            coming = pool.submit(next, chunks, None)
            yield chunk


def shown(value: Any) -> str:
    """A value for a message: short, and with control characters escaped."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    text = value.decode() if isinstance(value, bytes) else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def too_long(place: str, advice: str) -> UnreadableFile:
    return UnreadableFile(f"{place}: the record is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB. {advice}")


def check_width(place: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UnreadableFile(
            f"{place}: there are more than {MAX_COLUMNS:,} columns or keys, which is the limit. "
            "If the keys are data, load them into a map column of an existing table."
        )
