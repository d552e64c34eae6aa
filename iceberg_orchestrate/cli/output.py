"""Results on standard output: aligned for people, or as JSON or CSV for programs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import pyarrow as pa
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..engines.cells import as_text, concatenated, csv_lines, json_objects, json_text
from ..maintenance.results import human_bytes
from .phrases import counted
from .terminal import discard_stdout, note, printable

Record = Mapping[str, Any]
# For people: each heading, and the key or the function that gives its value. The most useful come first.
View = Mapping[str, str | Callable[[Record], Any]]

_GAP = 2
_NARROWEST, _WIDEST = 8, 44
_LONGEST_VALUE = 60
_ROWS_PER_PIECE = 16_384


class Size(int):
    """A number of bytes."""


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: list[str]
    is_number: bool
    folds: bool

    @cached_property
    def width(self) -> int:
        return max(map(cell_len, [self.heading, *self.cells]))


def write(text: str | bytes) -> bool:
    """False once the reader has closed the pipe. The command goes on, so that its exit code still tells the truth."""
    data = memoryview(text.encode(sys.stdout.encoding, "backslashreplace") if isinstance(text, str) else text)
    try:
        while data:  # an unbuffered stream may take only a part
            data = data[sys.stdout.buffer.write(data) :]
        sys.stdout.flush()
    except BrokenPipeError:
        discard_stdout()
        return False
    return True


def say(line: str = "") -> bool:
    return write(printable(line) + "\n")


def show_json(value: Any, indent: bool = True) -> bool:
    return write(f"{json_text(value, indent)}\n".encode())


def show_csv(records: Sequence[Record], keys: Sequence[str], header: bool = True) -> bool:
    def spelled(value: Any) -> str | None:
        if isinstance(value, datetime):
            return value.isoformat()
        return value if value is None or isinstance(value, str) else json_text(value)

    columns = [pa.array([key] * header + [spelled(record[key]) for record in records], pa.string()) for key in keys]
    return write(concatenated(csv_lines(columns, sys.stdout.isatty())))


def show(output_format: str, records: Sequence[Record], keys: Iterable[str], view: View, if_empty: str) -> None:
    if output_format == "json":
        show_json(records)
    elif output_format == "csv":
        show_csv(records, list(keys))
    elif records:
        show_table(records, view)
    else:
        note(if_empty)


def show_one(output_format: str, record: Record, sentence: str) -> None:
    if output_format == "json":
        show_json(record)
    elif output_format == "csv":
        show_csv([record], list(record))
    else:
        say(sentence)


def show_table(records: Sequence[Record], view: View, as_note: bool = False) -> None:
    """A column with nothing in it is left out."""
    columns = []
    for heading, source in view.items():
        values = [record[source] if isinstance(source, str) else source(record) for record in records]
        cells = [printable(readable(value)) for value in values]
        is_number = any(isinstance(value, int) and not isinstance(value, bool) for value in values)
        is_whole = is_number or heading == "snapshot" or any(isinstance(value, datetime) for value in values)
        columns += [_Column(heading, cells, is_number, not is_whole)] if any(cells) else []
    _draw(columns, as_note, "--format json has all")


def readable(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, int):
        return human_bytes(value) if isinstance(value, Size) else f"{value:,}"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}Z"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    return ", ".join(value) if isinstance(value, list | tuple) else str(value)


def show_rows(rows: pa.Table) -> None:
    """A table's own rows. A terminal gets long values cut short."""
    longest = _LONGEST_VALUE if sys.stdout.isatty() else sys.maxsize
    columns = []
    for field, column in zip(rows.schema, rows.columns, strict=True):
        texts = ("null" if v is None else v for chunk in column.chunks for v in as_text(chunk).to_pylist())
        cells = [printable(text if len(text) <= longest else text[: longest - 1] + "…") for text in texts]
        is_number = any(test(field.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))
        folds = not is_number and not pa.types.is_temporal(field.type)
        columns.append(_Column(printable(field.name), cells, is_number, folds))
    _draw(columns, False, "choose with --columns")


def stream_rows(output_format: str, batches: pa.RecordBatchReader, progress: Callable[[int], object]) -> None:
    """JSON is one array, with a row on each line. It is closed only after the last row."""
    names, done, is_json = batches.schema.names, 0, output_format == "json"
    if not (write(b"[") if is_json else show_csv([], names)):
        return
    for batch in batches:
        for start in range(0, len(batch), _ROWS_PER_PIECE):
            columns = batch.slice(start, _ROWS_PER_PIECE).columns
            if is_json:
                text = (b",\n" if done else b"\n") + concatenated(json_objects(names, columns), ",\n")
            else:
                text = concatenated(csv_lines(columns, sys.stdout.isatty()))
            if not write(text):
                return
            progress(done := done + len(columns[0]))
    if is_json:
        write(b"\n]\n")


def _draw(columns: list[_Column], as_note: bool, advice: str) -> None:
    """A pipe gets whole lines, for grep. A terminal gets as many columns as fit, and a note of the rest."""
    stream = sys.stderr if as_note else sys.stdout
    if not stream.isatty():
        lines = _aligned(columns)
        for line in lines if as_note else ():
            note(line)
        write("" if as_note else "".join(f"{line}\n" for line in lines))
        return
    console = Console(file=stream, markup=False, emoji=False, highlight=False)
    widths = _fitted(columns, console.width)
    table = Table(box=None, padding=(0, _GAP, 0, 0), pad_edge=False, header_style="bold")
    for column, width in zip(columns, widths, strict=False):
        table.add_column(Text(column.heading), justify="right" if column.is_number else "left", width=width)
        table.columns[-1].overflow = "fold"
    for row in zip(*(column.cells for column in columns[: len(widths)]), strict=True):
        table.add_row(*map(Text, row))
    console.print(table)
    if hidden := [column.heading for column in columns[len(widths) :]]:
        note(f"No room for {counted(len(hidden), 'more column')} ({advice}): {', '.join(hidden)}")


def _aligned(columns: list[_Column]) -> list[str]:
    def padded(column: _Column) -> list[str]:
        width = column.width
        spaces = ((text, " " * (width - cell_len(text))) for text in [column.heading, *column.cells])
        return [space + text if column.is_number else text + space for text, space in spaces]

    return [(" " * _GAP).join(row).rstrip() for row in zip(*map(padded, columns), strict=True)]


def _fitted(columns: list[_Column], room: int) -> list[int]:
    """The widths of the first columns, as many as fit. Text is folded only if it is very long, or the last to fit."""
    widths: list[int] = []
    for column in columns:
        if widths and room < (min(column.width, _NARROWEST) if column.folds else column.width):
            break
        widths.append(min(column.width, room, _WIDEST))
        room -= widths[-1] + _GAP
    room += _GAP
    for index, width in enumerate(widths):
        widths[index] = min(columns[index].width, width + room)
        room -= widths[index] - width
    return widths
