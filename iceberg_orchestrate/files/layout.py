"""Where the table is in a CSV file or a sheet, and which column each name means."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import dropwhile
from typing import Any, NamedTuple

from ..errors import Remedy, Setting, UnreadableFile
from .chunks import Header, check_width, shown

_HEADER_LINE, _FOOTER_ROWS = Setting("header_line"), Setting("footer_rows")
SAMPLE_ROWS = 100
_VALUE = re.compile(r"[-+]?\d[\d.,:/ TZ+-]*")
_REMARK = re.compile(r"#|[^:]*:( |$)")
_YEAR = re.compile(r"(19|20)\d\d")
_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum:?|summe:?|gesamt:?|totaal:?|totale:?")


class Row(NamedTuple):
    """A row that is not blank."""

    line: int
    cells: list[Any]
    after_blank: bool = False

    def texts(self) -> list[str]:
        """The cells as trimmed text, up to the last that holds something."""
        texts = ["" if c is None else (c.decode() if isinstance(c, bytes) else str(c)).strip() for c in self.cells]
        while texts and not texts[-1]:
            texts.pop()
        return texts


@lru_cache(4096)
def fold(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def match_names(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Each name's column: the known one of that spelling, else the only one that differs in case and spaces."""
    matched, columns = {name: name for name in names}, set(known)
    free = defaultdict(list)
    for column in columns - matched.keys():
        free[fold(column)].append(column)
    loose = {name: fold(name) for name in matched if name not in columns}
    claims = Counter(loose.values())
    return matched | {name: free[key][0] for name, key in loose.items() if len(free[key]) == claims[key] == 1}


def count_known(row: Row, known: Sequence[str]) -> int:
    return len({fold(text) for text in row.texts() if text} & set(map(fold, known))) if known else 0


def find_header(name: str, rows: Sequence[Row], header_line: int | None, known: Sequence[str]) -> Header:
    """The header among the first rows. `known` is the columns of the table, if there is one."""
    if not rows and header_line:
        raise UnreadableFile(f"{name} has nothing on or after line {header_line}.", Remedy("Correct {}.", _HEADER_LINE))
    if not rows:
        raise UnreadableFile(f"{name} has no header and no rows. Replace it or leave it out.")
    if header_line == 0:
        width = len(known) or max(len(row.cells) for row in rows)
        check_width(name, width)
        return Header(0, list(known) or [f"column_{i + 1}" for i in range(width)])
    if header_line is None:
        row = rows[_header_index(name, rows, known)]
    elif (row := rows[0]).line != header_line:
        raise UnreadableFile(
            f"{name}, line {header_line}: there are no column names here.", Remedy("Correct {}.", _HEADER_LINE)
        )
    texts = row.texts()
    check_width(f"{name}, line {row.line}", len(texts))
    names = [text or f"column_{i + 1}" for i, text in enumerate(texts)]
    if not names:
        raise UnreadableFile(
            f"{name}, line {row.line}: there are no column names here.", Remedy("Set {}.", _HEADER_LINE)
        )
    if repeated := [text for text, count in Counter(names).items() if count > 1]:
        raise UnreadableFile(
            f"{name}, line {row.line}: two columns are named {shown(repeated[0])}.",
            Remedy("Rename one, or set {} if this is not the header.", _HEADER_LINE),
        )
    return Header(row.line, names, frozenset(names) - set(texts), row is not rows[0])


def _header_index(name: str, rows: Sequence[Row], known: Sequence[str]) -> int:
    """Rows above the header are lost, so they must look like a title or notes, and the header must not be data."""
    texts = [row.texts() for row in rows]
    filled = [sum(map(bool, cells)) for cells in texts]
    matches = [count_known(row, known) for row in rows[:30]]
    best = matches.index(max(matches))

    def has_values(index: int) -> bool:
        return any(_VALUE.fullmatch(text) and not _YEAR.fullmatch(text) for text in texts[index])

    def refuse(index: int, why: str) -> UnreadableFile:
        return UnreadableFile(
            f"{name}, line {rows[index].line}: {why}.",
            Remedy(
                "Set {} to the line with the column names, or to 0 if there is none. "
                "If the columns are split wrongly, set {}.",
                _HEADER_LINE,
                Setting("delimiter"),
            ),
        )

    def is_below_notes(index: int) -> bool:
        above, below, width = range(index), range(index + 1, len(rows)), len(texts[index])
        if has_values(index) or any(len(texts[i]) >= width for i in above):
            return False
        is_title = all(filled[i] <= 1 for i in above)
        if rows[index].after_blank:
            return is_title or all(len(rows[i].cells) >= width for i in below[:1])
        is_padded = all(len(rows[i].cells) >= width for i in above)
        is_remarks = all(_REMARK.match("".join(texts[i][:1])) for i in above)
        return bool(below) and (is_remarks or (is_title and (is_padded or any(map(has_values, below)))))

    # One cell of a data row may happen to equal a column's name, so one match must be the whole header.
    if matches[best] > 1 or (matches[best] == filled[best] == 1 and (best == 0 or len(known) == 1)):
        if best and not rows[best].after_blank and has_values(best - 1) and filled[best - 1] >= filled[best]:
            raise refuse(best - 1, "this looks like data above the column names")
        return best
    # The header reaches as far to the right as the rows below it. A row that is too long is refused when it is read.
    wider = [i for i in range(1, len(rows)) if len(texts[i]) > max(map(len, texts[:i]))]
    index = next(filter(is_below_notes, reversed(wider)), 0)
    if has_values(index) and not matches[0]:
        raise refuse(index, "this looks like data, not like column names")
    gaps = "" in dropwhile(lambda text: not text, texts[index])
    if gaps and index + 1 < len(rows) and filled[index + 1] > filled[index] and not has_values(index + 1):
        raise refuse(index, "the header seems to have two rows")
    return index


def without_footer(name: str, rows: list[Row], footer_rows: int | None) -> list[Row]:
    """The last rows of a file, less its footer. A row of totals would load as data, so it needs the caller's word."""
    if footer_rows is not None:
        if footer_rows > len(rows):
            raise UnreadableFile(
                f"{name} does not end in a footer of {footer_rows} rows.", Remedy("Correct {}.", _FOOTER_ROWS)
            )
        return rows[: len(rows) - footer_rows]
    last = list(filter(None, rows[-1].texts())) if len(rows) > 1 else []
    if len(last) > 1 and _TOTAL.fullmatch(last[0]) and all(map(_VALUE.fullmatch, last[1:])):
        raise UnreadableFile(
            f"{name}, line {rows[-1].line}: the last row, {last[0]!r}, looks like a row of totals.",
            Remedy("Set {} to 1 to leave it out, or to 0 to load it.", _FOOTER_ROWS),
        )
    return rows


def to_columns(name: str, rows: Sequence[Row], header: Header, advice: Remedy) -> dict[str, list[Any]]:
    """Rows turned into columns. Only empty cells may lie beyond the header, and none may be missing."""
    width = len(header.names)
    for row in rows:
        if len(row.cells) != width and (problem := raggedness(row, width)):
            raise UnreadableFile(f"{name}, line {row.line}: the {problem}", advice)
    return {column: [row.cells[i] for row in rows] for i, column in enumerate(header.names)}


def raggedness(row: Row, width: int) -> str | None:
    if len(row.cells) == width or (len(row.cells) > width and len(row.texts()) <= width):
        return None
    return f"row has {min(len(row.cells), max(len(row.texts()), width))} fields, not {width}."


def is_layout_certain(header: Header, rows: Sequence[Row], known: Sequence[str]) -> bool:
    """Whether ragged rows among these, the first below the header, are at fault, and not the header or delimiter."""
    if header.line and count_known(Row(header.line, header.names), known) * 2 > len(header.names):
        return True
    ragged = sum(bool(raggedness(row, len(header.names))) for row in rows)
    return not ragged or (len(header.names) > 1 and bool(header.line or known) and ragged * 2 <= len(rows))
