"""Setting aside the malformed rows of a delimited file, where it is certain which lines they take."""

from __future__ import annotations

import re

from ..errors import UnreadableFile
from .chunks import Fault, printable
from .dialect import LINE, WIDTH_ADVICE, BadQuote, Dialect
from .encodings import DAMAGED, NOT_UTF8
from .layout import (
    raggedness,
)


class Sieve:
    """Finds malformed rows, and leaves empty lines in their place, so that the other rows keep their line numbers."""

    def __init__(self, dialect: Dialect, width: int) -> None:
        self.dialect, self.width = dialect, width
        self.expects_faults = True  # as the last block had some
        self.doubt: UnreadableFile | None = None  # a bad quote, which may have opened a cell of several lines
        self.is_open = False  # such a quote was not closed in its own line
        d, q = re.escape(dialect.delimiter), re.escape(dialect.quote)
        escape = re.escape(dialect.escape or "")
        inside = f"[^{q}{escape}\udc80-\udcff]*+"
        cell = (f"{q}{inside}(?:{q}{q}{inside})*+{q}|" if q else "") + f"[^{d}{q}\r\n\udc80-\udcff]*+"
        self._sound = re.compile(f"(?:(?:{cell})(?:{d}(?:{cell})){{{width - 1}}}+(?:\r\n|\r|\n))*+")

    def sift(self, text: str, line: int, *, final: bool) -> tuple[str, list[Fault], int]:
        """The whole rows at the start of the text without the bad ones, the bad ones, and where they all end."""
        kept, bad, position = [], [], 0
        while sound := self._sound.match(text, position):
            kept.append(sound[0])
            position, line = sound.end(), line + lines_in(sound[0])
            if position == len(text) or not (found := self.judge(text, position, line, final)):
                break
            end, reason = found
            row = text[position:end]
            if reason:
                bad.append(Fault(line, printable(row.rstrip("\r\n")), reason))
            kept.append("\r\n" * lines_in(row) if reason else row)
            position, line = end, line + lines_in(row)
        return "".join(kept), bad, position

    def judge(self, text: str, start: int, line: int, final: bool) -> tuple[int, str | None] | None:
        """Where the row ends, and what is wrong with it. None if it goes on beyond the text."""
        dialect, first = self.dialect, LINE.match(text, start)
        assert first
        if not first[1].strip(f" \t{dialect.delimiter}"):
            return first.end(), None
        try:
            found = next(dialect.rows(text, line, final=final, position=start), None)
        except BadQuote as error:
            # A quote that is open at the end of the file may be a cell of several lines that was cut short.
            is_last = final and not text[first.end() :].strip()
            is_whole = error.is_closed and first[1].count(dialect.delimiter) >= self.width - 1
            if error.start >= first.end() or not (is_last or is_whole):
                raise
            self.doubt, self.is_open = self.doubt or error, self.is_open or error.end > first.end()
            return first.end(), error.problem.capitalize()
        if not found:
            return None
        row, end = found
        written = text[start:end]
        if self.doubt and self._may_close(written):
            raise self.doubt
        if problem := raggedness(row, self.width):
            # Two stray quotes can make one cell of the good rows between them.
            if end > first.end() and any(
                part.count(dialect.delimiter) >= self.width - 1 for part in LINE.findall(text, first.end(), end)
            ):
                raise UnreadableFile(f"{dialect.name}, line {line}: the {problem}", WIDTH_ADVICE)
            return end, f"The {problem}"
        return end, NOT_UTF8 if DAMAGED.search(written) else None

    def _may_close(self, row: str) -> bool:
        """Whether a cell without an opening quote ends in a quote or, after one that was left open, has any."""
        quote, cells = self.dialect.quote, (bare for _, _, bare, _ in self.dialect.field.findall(row))
        return any(quote in cell if self.is_open else cell.rstrip().endswith(quote) for cell in cells)


def lines_in(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
