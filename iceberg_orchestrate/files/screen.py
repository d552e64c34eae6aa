"""Finding the rows whose values the table cannot hold, before anything is inferred from them.

How a file writes numbers and dates is learnt from its good rows, so a value is bad only if it fails however the file
turns out to write them. A value that fails in just one way is kept, and fails the file if that is the file's way.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from . import numbers, times
from .chunks import Cells, Chunk, Indices, Misfit, taken, without_rows
from .convert import blame, column_of, convert_cells
from .json_records import decode
from .layout import match_names
from .text_file import Path, TextFile

_Way = tuple[str, str]  # a decimal mark and a date order
_EITHER_MARK = r"\s*\D?[1-9]\d{0,2}[.,]\d{3}\s*"
_ADVICE = re.compile(r"(?<=\.) [A-Z][^.]*\.$")
_PROOF_ROWS = 1000


@dataclass
class _Reading(TextFile):
    """The file, supposed to be written in one way. It notes where that mattered."""

    way: _Way = (".", "dmy")
    marked: set[Path] = field(default_factory=set)
    ordered: set[Path] = field(default_factory=set)

    def assumes_point(self) -> bool:
        return self.way[0] == "."

    def decimal_mark(self, path: Path) -> tuple[str, bool]:
        self.marked.add(path)
        return self.way[0], True

    def date_order(self, path: Path) -> str:
        self.ordered.add(path)
        return self.way[1]

    def holds_for(self, file: TextFile) -> bool:
        """Whether the file itself would have been read so."""
        if self.new_keys:
            return False
        if not (file.assumes_point() or all(file.decimal_mark(path)[0] == "." for path in self.read_with_point)):
            return False
        if not file.profile:
            file.read_with_point |= self.read_with_point
        same_marks = all(file.decimal_mark(path) == (self.way[0], True) for path in self.marked)
        return same_marks and all(file.date_order(path) == self.way[1] for path in self.ordered)


class ValueScreen:
    """Takes the bad rows out of the chunks of one pass, in order."""

    def __init__(self, table: pa.Schema, is_merge: bool, file: TextFile) -> None:
        self._table, self._is_merge, self._file = table, is_merge, file
        self._names = dict.fromkeys(file.names)
        self._last_way: dict[str, _Way] = {}
        self._proven: dict[str, str] = {}  # the decimal mark that a column's good rows need
        self._troubled: set[str] = set()

    def __call__(self, chunk: Chunk) -> Chunk:
        self._names |= dict.fromkeys(chunk.columns)
        matched = match_names(self._names, self._table.names)
        fields = {name: self._table.field(column) for name, column in matched.items() if column in self._table.names}
        faults: dict[int, str] = {}
        # A whole column takes long to fail, so where one has failed before, the unusual values go first.
        for name, wanted in fields.items():
            if name in self._troubled and (suspects := _unusual(chunk.columns.get(name), wanted)) is not None:
                faults = self._faults(chunk, name, wanted, suspects) | faults
        chunk, faults = without_rows(chunk, faults), {}
        for name, wanted in fields.items():
            if found := self._converted(chunk, name, wanted):
                column, reading = found
                converted = {**chunk.converted, name: (column, reading.holds_for)}
                chunk = replace(chunk, converted=converted, memory=chunk.memory + column.nbytes)
            else:
                self._troubled.add(name)
                faults = self._faults(chunk, name, wanted, np.arange(chunk.rows)) | faults
        chunk, faults = without_rows(chunk, faults), {}
        for name, wanted in fields.items():
            if pa.types.is_decimal(wanted.type) and name in chunk.columns and name not in self._proven:
                faults = self._faults_by_own_mark(chunk, name, wanted) | faults
        return without_rows(chunk, faults)

    def _ways(self, name: str, wanted: pa.Field) -> list[_Way]:
        options, kind = self._file.options, str(wanted.type)
        marks = options.decimal or (".," if re.search("int|float|double|decimal", kind) else ".")
        order = times.given_order(options)
        orders = [order] if order else ["dmy", "mdy"] if re.search("date|timestamp", kind) else ["dmy"]
        return sorted(product(marks, orders), key=lambda way: way != self._last_way.get(name))

    def _reading(self, way: _Way) -> _Reading:
        file = self._file
        new_keys: set[str] | None = set() if file.is_json else None  # the table's structs gain them
        return _Reading(file.name, file.read, file.is_json, file.table, file.options, new_keys=new_keys, way=way)

    def _converted(self, chunk: Chunk, name: str, wanted: pa.Field) -> tuple[pa.Array, _Reading] | None:
        for way in self._ways(name, wanted):
            if self._proven.get(name, way[0]) == way[0]:
                reading = self._reading(way)
                with suppress(Misfit):
                    column = column_of(chunk, name, wanted, reading)
                    self._last_way[name] = way
                    return column, reading
                if not (reading.marked or reading.ordered):
                    break
        return None

    def _faults(self, chunk: Chunk, name: str, wanted: pa.Field, rows: Indices) -> dict[int, str]:
        """The reason for each of these rows that fails in every way."""
        cells = taken(chunk.columns.get(name, [None] * chunk.rows), rows)
        may_be_absent = self._is_merge and not wanted.nullable  # the table may have what a record leaves out
        if chunk.source and chunk.records and (chunk.as_written or may_be_absent):
            records = [decode(text.strip())[0] for _, text in chunk.source(rows)]
            rows = rows[np.array([name in record or not may_be_absent for record in records], bool)]
            cells = [record.get(name) for record in records if name in record or not may_be_absent]
        proven = self._proven.get(name)
        first, *others = sorted(self._ways(name, wanted), key=lambda way: way[0] != (proven or way[0]))
        faults = dict(_misfits(cells, np.arange(len(rows)), wanted, (name,), self._reading(first)))
        for way in others:
            tried = np.array(list(faults), np.int64)
            if proven and way[0] != proven:
                tried = tried[~_has_either_mark(taken(cells, tried))]
            failed = dict(_misfits(taken(cells, tried), tried, wanted, (name,), self._reading(way)))
            for index in set(tried.tolist()) - failed.keys():
                del faults[index]
        tried = np.array(list(faults), np.int64)
        values = taken(cells, tried)
        values = values if isinstance(values, list) else values.to_pylist()
        return dict(zip(rows[tried].tolist(), map(_reason, faults.values(), values), strict=True))

    def _faults_by_own_mark(self, chunk: Chunk, name: str, wanted: pa.Field) -> dict[int, str]:
        """12.345 may be a whole number, but beside 1.25 it is not, and may then have a digit too many."""
        text = _texts(chunk.columns[name] if name not in chunk.converted else chunk.columns[name][:_PROOF_ROWS])
        text = pc.utf8_trim_whitespace(text)
        point, comma = (numbers.matches(text, numbers.pattern(mark)) for mark in ".,")
        only = {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}
        marks = [mark for mark, needs in only.items() if needs.true_count]
        if len(marks) != 1:
            return {}
        self._proven[name] = marks[0]
        rows = np.flatnonzero(_has_either_mark(chunk.columns[name]))
        return self._faults(chunk, name, wanted, rows)


def _texts(cells: Cells) -> pa.Array:
    if isinstance(cells, list):
        return pa.array([cell if isinstance(cell, str) else None for cell in cells], pa.string())
    return cells if pa.types.is_string(cells.type) else pa.nulls(len(cells), pa.string())


def _has_either_mark(cells: Cells) -> npt.NDArray[np.bool_]:
    return np.asarray(numbers.matches(_texts(cells), _EITHER_MARK).fill_null(False))


def _unusual(cells: Cells | None, wanted: pa.Field) -> Indices | None:
    """The rows that are most likely to fail. It is only a hint: the others are converted too."""
    if cells is None or isinstance(cells, list) or pa.types.is_nested(cells.type):
        return None
    kind = wanted.type
    if pa.types.is_integer(kind):
        usual = rf"-?\d{{1,{18 if kind.bit_width == 64 else 9}}}"
    elif pa.types.is_decimal(kind):
        usual = rf"-?\d{{1,{max(kind.precision - kind.scale, 1)}}}([.,]\d{{0,{max(kind.scale, 0)}}})?"
    elif pa.types.is_floating(kind):
        usual = r"-?\d+([.,]\d+)?"
    elif pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        usual = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])([T ]([01]\d|2[0-3]):[0-5]\d.*)?"
    else:
        return None if wanted.nullable else np.flatnonzero(np.asarray(cells.is_null()))
    return np.flatnonzero(~np.asarray(numbers.matches(cells.cast(pa.string()), usual).fill_null(wanted.nullable)))


def _misfits(cells: Cells, rows: Indices, wanted: pa.Field, path: Path, file: TextFile) -> Iterator[tuple[int, Misfit]]:
    """Each row whose cell fails. Where a misfit does not say which cells it means, they are found by halving."""
    while len(rows):
        try:
            convert_cells(cells, wanted, path, file)
            return
        except Misfit as error:
            misfit = error.with_traceback(None)
        if len(rows) == 1:
            where = np.ones(1, bool)
        elif misfit.where is not None and misfit.where.true_count and misfit.path == path:
            where = np.asarray(misfit.where.fill_null(False))
        else:
            half = len(rows) // 2
            yield from _misfits(cells[:half], rows[:half], wanted, path, file)
            cells, rows = cells[half:], rows[half:]
            continue
        yield from ((row, misfit) for row in rows[where].tolist())
        cells, rows = taken(cells, np.flatnonzero(~where)), rows[~where]


def _reason(misfit: Misfit, cell: object) -> str:
    column, value = blame(misfit.path, misfit.value if len(misfit.path) > 1 else cell)
    return f"In column {column}, {value} {_ADVICE.sub('', str(misfit))}"
