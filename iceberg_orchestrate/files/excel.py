"""One sheet of an Excel workbook, as columns of values."""

from __future__ import annotations

import datetime as dt
import re
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import chain, dropwhile, islice
from typing import Any

from ..errors import Remedy, Setting, UnreadableFile, did_you_mean, import_extra
from .chunks import Chunk, Fault, Header, Screen
from .json_records import as_json
from .layout import (
    SAMPLE_ROWS,
    Row,
    count_known,
    find_header,
    is_layout_certain,
    raggedness,
    to_columns,
    without_footer,
)
from .options import ReadOptions
from .sources import InputFile

CHUNK_ROWS = 10_000
_WIDTH_ADVICE = Remedy("Name every column, or set {} if the sheet is laid out otherwise.", Setting("header_line"))


def read_excel(file: InputFile, options: ReadOptions, known: Sequence[str], screen: Screen | None) -> Generator[Chunk]:
    openpyxl = import_extra("openpyxl", "excel")
    with ExitStack() as stack:

        @cache
        def workbook(values: bool) -> Any:
            stream = stack.enter_context(file.open(seekable=True))
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
                return openpyxl.load_workbook(stream, read_only=True, data_only=values, keep_links=False)

        sheet = _choose_sheet(file.name, workbook(True), options.sheet, known)
        name = f"{file.name}, sheet {sheet.title!r}"
        rows = _rows(sheet, _formula_check(name, lambda: workbook(False)[sheet.title]))
        rows = dropwhile(lambda row: row.line < (options.header_line or 0), rows)
        sample = list(islice(rows, SAMPLE_ROWS))
        width = max((len(row.cells) for row in sample), default=0)
        header = find_header(name, [_widened(row, width) for row in sample], options.header_line, known)
        below = [_widened(row, len(header.names)) for row in sample if row.line > header.line]
        sets_aside = bool(screen) and is_layout_certain(header, below, known)
        held: list[Row] = []
        for row in chain(sample, rows):
            if row.line > header.line:
                held.append(_widened(row, len(header.names)))
            if len(held) > CHUNK_ROWS + 1 + (options.footer_rows or 0):
                yield _chunk_of(name, held[:CHUNK_ROWS], header, options, sets_aside)
                del held[:CHUNK_ROWS]
        yield _chunk_of(name, without_footer(name, held, options.footer_rows), header, options, sets_aside)


def _choose_sheet(name: str, workbook: Any, wanted: str | None, known: Sequence[str]) -> Any:
    """The named sheet, else the only visible one that looks like the table."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if wanted is not None:
        if wanted not in sheets:
            raise UnreadableFile(f"{name} has no sheet {wanted!r}. {did_you_mean(wanted, sheets)}")
        return sheets[wanted]
    visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"] or list(sheets)
    samples = {title: list(islice(_rows(sheets[title], lambda cell: None), 20)) for title in visible}
    tests: list[Callable[[Row], object]] = [
        lambda row: count_known(row, known) * 2 > sum(map(bool, row.texts())),
        lambda row: sum(map(bool, row.texts())) > 1,
        lambda row: True,
    ]
    for test in tests:
        titles = [title for title, rows in samples.items() if any(map(test, rows))]
        if len(titles) > 1:
            raise UnreadableFile(
                f"{name} has data on the sheets {', '.join(map(repr, titles))}.",
                Remedy("Set {} to one.", Setting("sheet")),
            )
        if titles:
            return sheets[titles[0]]
    return sheets[visible[0]]


def _all_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some writers state too small a range, and the rows beyond it would be lost
    return enumerate(sheet.iter_rows(), 1)


def _rows(sheet: Any, check_empty: Callable[[Any], None]) -> Iterator[Row]:
    previous = 0
    for line, cells in _all_rows(sheet):
        for cell in cells:
            if cell.value is None and cell.data_type == "n" and hasattr(cell, "row"):
                check_empty(cell)
        row = Row(line, [_value(cell) for cell in cells], line > previous + 1)
        if extent := len(row.texts()):
            yield row._replace(cells=row.cells[:extent])
            previous = line


def _formula_check(name: str, open_formulas: Callable[[], Any]) -> Callable[[Any], None]:
    """A formula that no spreadsheet has calculated looks like an empty cell; only a second reading tells."""
    rows: Iterator[tuple[int, Any]] | None = None
    line, cells = 0, ()

    def check(cell: Any) -> None:
        nonlocal rows, line, cells
        rows = rows or _all_rows(open_formulas())
        while line < cell.row:
            line, cells = next(rows)
        if list(cells)[cell.column - 1].data_type == "f":
            raise UnreadableFile(
                f"{name}, line {line}: cell {cell.coordinate} is a formula with no saved result. "
                "Open the workbook in a spreadsheet and save it."
            )

    return check


def _value(cell: Any) -> Any:
    value = cell.value
    if value is None or isinstance(value, str | bool):
        return None if value == "" else value
    if isinstance(value, dt.datetime):
        is_day = value.time() == dt.time() and "h" not in cell.number_format.lower()
        return value.date().isoformat() if is_day else value.isoformat(" ")
    if isinstance(value, dt.date | dt.time | dt.timedelta):
        return str(value)
    if value == int(value) and abs(value) < 1e15:
        if value >= 0 and re.fullmatch("00+", cell.number_format):  # a code that is shown with its leading zeros
            return str(int(value)).zfill(len(cell.number_format))
        return b"%d" % value
    # A spreadsheet has 15 digits: what 0.1 + 0.2 leaves beyond them is noise, if the rest is short.
    rounded = f"{value:.15g}"
    return (rounded if len(rounded) < 14 and isinstance(value, float) else repr(value)).encode()


def _widened(row: Row, width: int) -> Row:
    return row._replace(cells=row.cells + [None] * (width - len(row.cells)))


def _chunk_of(name: str, rows: list[Row], header: Header, options: ReadOptions, sets_aside: bool) -> Chunk:
    width = len(header.names)
    problems = [(row, raggedness(row, width) if sets_aside else None) for row in rows]
    bad = tuple(Fault(row.line, as_json(row.cells), f"The {problem}") for row, problem in problems if problem)
    rows = [row for row, problem in problems if not problem]
    columns = to_columns(name, rows, header, _WIDTH_ADVICE)
    if nulls := {*(options.null_values or ()), *(text.encode() for text in options.null_values or ())}:
        columns = {key: [None if v in nulls else v for v in values] for key, values in columns.items()}
    lines = [row.line for row in rows]
    memory = 80 * len(rows) * len(columns)
    return Chunk(
        dict(columns),
        len(rows),
        lambda i: f"{name}, line {lines[i]}",
        memory,
        header=header,
        source=lambda wanted: [(lines[i], as_json(rows[i].cells)) for i in wanted],
        bad=bad,
    )
