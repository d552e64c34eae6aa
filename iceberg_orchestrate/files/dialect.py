"""How a delimited file is written, and its rows as Python splits them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..errors import Remedy, Setting, UnreadableFile
from .chunks import MAX_RECORD_BYTES, too_long
from .encodings import DAMAGE, count_lines
from .layout import (
    Row,
)

LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n)")
_QUOTE_ADVICE = Remedy(
    "Correct it, or set {} if quotes are written as \\\", or {} to '' if they are ordinary text.",
    Setting("escape"),
    Setting("quote"),
)
WIDTH_ADVICE = Remedy(
    "Correct the row, or set {}, {} or {} if the file is laid out otherwise.",
    *map(Setting, ("delimiter", "header_line", "footer_rows")),
)


class BadQuote(UnreadableFile):
    problem, start, end, is_closed = "", 0, 0, False  # `start` and `end` are the field's


@dataclass(frozen=True)
class Dialect:
    name: str
    delimiter: str
    quote: str
    escape: str | None
    nulls: tuple[str, ...] = ("",)
    quotes_all: bool = False  # then a quoted null value is null too, as the writer had no other way to say it
    padded: bool = False  # a space follows each delimiter

    @cached_property
    def field(self) -> re.Pattern[str]:
        d, q, e = (re.escape(mark) for mark in (self.delimiter, self.quote, self.escape or ""))
        inside = f"[^{q}{e}]++|{q}{q}" + (f"|{e}." if e and e != q else "")
        space = "" if self.delimiter == " " else " *+"
        return re.compile(f"(?s)(?:{space}{q}((?:{inside})*+)({q}?){space}|([^{d}\r\n]*+))({d}|\r\n|\r|\n)?")

    def rows(self, text: str, line: int, *, final: bool = True, position: int = 0) -> Iterator[tuple[Row, int]]:
        """Each row that is not blank, and where it ends. The text ends in a line end; unless final, within a row."""
        after_blank, filler = False, f" \t{self.delimiter}"
        while plain := LINE.match(text, position):
            cells: list[str | None]
            end, lines = plain.end(), 1
            if not plain[1].strip(filler):
                cells = []
            elif self.quote and self.quote in plain[1]:
                cells, end = self._quoted_cells(text, position, line, final)
                if not cells:
                    return
                lines = count_lines(text[position:end].encode(errors=DAMAGE)) if end > plain.end() else 1
            else:
                cells = [self._bare(cell) for cell in plain[1].split(self.delimiter)]
            if end - position > MAX_RECORD_BYTES:
                raise too_long(f"{self.name}, line {line}", "Check its line ends and quotes.")
            if cells:
                yield Row(line, cells, after_blank), end
            position, line, after_blank = end, line + lines, not cells

    def _bare(self, cell: str) -> str | None:
        cell = cell.lstrip(" ") if self.padded else cell
        return None if cell in self.nulls else cell

    def _quoted_cells(self, text: str, position: int, line: int, final: bool) -> tuple[list[str | None], int]:
        cells: list[str | None] = []
        while field := self.field.match(text, position):
            quoted, closed, bare, end = field.groups()
            if not end:
                if not closed and not final:
                    return [], position
                what = "has text after its closing quote" if closed else "opens a quote that is never closed"
                problem = f"field {len(cells) + 1} {what}."
                error = BadQuote(f"{self.name}, line {line}: {problem}", _QUOTE_ADVICE)
                error.problem, error.start, error.end, error.is_closed = problem, position, field.end(), bool(closed)
                raise error
            if quoted is None:
                cells.append(self._bare(bare))
            else:
                if self.escape:
                    q, e = re.escape(self.quote), re.escape(self.escape)
                    value = re.sub(f"{e}([{q}{e}])|{q}({q})", r"\1\2", quoted)
                else:
                    value = quoted.replace(self.quote * 2, self.quote)
                cells.append(None if self.quotes_all and value in self.nulls else value)
            position = field.end()
            if end != self.delimiter:
                break
        return cells, position
