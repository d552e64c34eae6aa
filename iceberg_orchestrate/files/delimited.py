"""CSV and its relatives, as columns of text.

Arrow splits every block whose quoting is regular. It accepts a quote that is never closed, which would swallow
rows, and it knows no line numbers; so `Dialect.rows` reads the other blocks, and finds the line for a message.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..errors import Remedy, Setting, UnreadableFile
from .chunks import MAX_RECORD_BYTES, Chunk, Header, Indices, Screen, too_long
from .dialect import LINE, WIDTH_ADVICE, Dialect
from .encodings import DAMAGE, DAMAGED, count_lines, utf8_blocks
from .layout import (
    SAMPLE_ROWS,
    Row,
    count_known,
    find_header,
    is_layout_certain,
    to_columns,
    without_footer,
)
from .options import ReadOptions
from .sieve import Sieve, lines_in
from .sources import InputFile

HEAD_BYTES = 1 << 20  # the dialect and the header are found in about this much
TAIL_BYTES = 8 << 10  # held back until the end of the file, where the footer is
_LINE_END = re.compile(rb"\r\n|\r|\n")


def read_delimited(
    file: InputFile, tabs: bool, options: ReadOptions, known: Sequence[str], screen: Screen | None
) -> Generator[Chunk]:
    with file.open() as stream:
        blocks = utf8_blocks(stream, file.name, options.encoding, keeps_damage=bool(screen))
        data, whole = _read_start(blocks, file.name, options.header_line or 0)
        dialect, header, data, line = _read_header(data, whole, file.name, tabs, options, known, screen)
        sieve = Sieve(dialect, len(header.names)) if screen else None
        tail = TAIL_BYTES * (1 + (options.footer_rows or 0))
        for block in chain([b""], blocks):
            data += block
            chunk, used = _split(data, _last_line_end(data, len(data) - tail), line, dialect, header, sieve)
            if chunk:
                yield _without_second_header(chunk, options)
            line, data = line + count_lines(data[:used]), data[used:]
            if len(data) > MAX_RECORD_BYTES + tail:
                raise too_long(f"{file.name}, line {line}", "Check its line ends and quotes.")
        text = data.decode(errors=DAMAGE) + "\n"
        text, bad, _ = sieve.sift(text, line, final=True) if sieve else (text, [], 0)
        rows = [row for row, _ in dialect.rows(text, line)]
        if bad and options.footer_rows:  # a footer need not be as wide as the rows
            footer = sorted([row.line for row in rows] + [fault.line for fault in bad])[-options.footer_rows :]
            rows += [Row(fault.line, []) for fault in bad if fault.line in footer]
            bad = [fault for fault in bad if fault.line not in footer]
        chunk = _chunk_of(without_footer(file.name, rows, options.footer_rows), dialect, header, len(data), text, line)
        yield _without_second_header(replace(chunk, bad=tuple(bad)), options)


def _without_second_header(chunk: Chunk, options: ReadOptions) -> Chunk:
    """Files that were joined end to end repeat their header, which would load as a row."""
    named = [name for name in chunk.columns if name not in chunk.header.unnamed]
    if options.header_line is not None or len(named) < 2:
        return chunk
    same = None
    for name in named:
        equal = pc.is_in(chunk.columns[name], pa.array([name, f"\ufeff{name}"]))
        same = equal if same is None else pc.and_(same, equal)
        if not same.true_count:
            return chunk
    raise UnreadableFile(
        f"{chunk.place(pc.index(same, True).as_py())}: the row repeats the header.",
        Remedy("Remove it, or set {} to {} if it is data.", Setting("header_line"), str(chunk.header.line)),
    )


def _read_start(blocks: Iterator[bytes], name: str, header_line: int) -> tuple[bytes, bool]:
    """Enough of the file to find the header in, and whether that is all of it."""
    data = b""
    for block in blocks:
        data += block
        if len(data) > MAX_RECORD_BYTES and not _LINE_END.search(data, 0, MAX_RECORD_BYTES):
            raise too_long(f"{name}, line 1", "Check its line ends.")
        if len(data) > MAX_RECORD_BYTES or (len(data) > HEAD_BYTES and count_lines(data) > header_line + SAMPLE_ROWS):
            return data, False
    return data, True


def _read_header(
    data: bytes, whole: bool, name: str, tabs: bool, options: ReadOptions, known: Sequence[str], screen: Screen | None
) -> tuple[Dialect, Header, bytes, int]:
    """The dialect, the header, and the data that follows it with its line number."""
    line, delimiter = 1, options.delimiter
    if hint := re.match(rb'"?sep=([^\r\n\x80-\xff])"?(\r\n|\r|\n)', data):  # Excel's own way to name the delimiter
        delimiter, line = delimiter or hint[1].decode(), 2
    line = max(line, options.header_line or 0)
    data = _from_line(data, line)
    text = (data + b"\n" if whole else data[: _last_line_end(data, len(data))]).decode(errors=DAMAGE)
    if re.search("[\0-\x08]", text[:200].splitlines()[0].replace(delimiter or ",", "") if text else ""):
        raise UnreadableFile(
            f"{name} is not text in an encoding that can be detected.",
            Remedy("Set {} or {}.", Setting("format"), Setting("encoding")),
        )
    dialect = Dialect(name, delimiter or ",", options.quote, options.escape)
    if delimiter is None:
        dialect = _detect_delimiter(text, line, dialect, "\t" if tabs else ",", known)
    sample = _sample(text, line, dialect)
    if not sample:  # raises if it is a quote that left no rows
        next(dialect.rows(text, line), None)
    header = find_header(name, [row for row, _ in sample], options.header_line, known)
    row, start = next(((row, end) for row, end in sample if row.line == header.line), (sample[0][0], 0))
    dialect = replace(
        dialect,
        nulls=("", *(options.null_values or ())),
        quotes_all=_is_all_quoted(text[start : sample[-1][1]], dialect),
        padded=_is_padded(row),
    )
    if DAMAGED.search(text, 0, start):
        raise UnreadableFile(f"{name}: the header is not UTF-8.", Remedy("Correct it, or set {}.", Setting("encoding")))
    consumed = text[:start].encode()
    line += count_lines(consumed)
    if screen:
        # One name says nothing for the delimiter, so ragged rows alone may have chosen it.
        is_chance = len(header.names) == 1 and dialect.delimiter != (delimiter or ("\t" if tabs else ","))
        dialect = _by_good_rows(text[start:], line, dialect, header, [] if is_chance else known, screen)
    return dialect, header, data[len(consumed) :], line


def _is_all_quoted(text: str, dialect: Dialect) -> bool:
    d, q = re.escape(dialect.delimiter), re.escape(dialect.quote)
    return bool(q and re.fullmatch(f"(?:\\s*+{q}(?:[^{q}]++|{q}{q})*+{q}{d}?)*+\\s*", text))


def _by_good_rows(
    text: str, line: int, dialect: Dialect, header: Header, known: Sequence[str], screen: Screen
) -> Dialect:
    """The dialect as the first good rows show it. Raises if too many are ragged to trust the header."""
    sieve, position, at, is_malformed = Sieve(dialect, len(header.names)), 0, line, False
    rows: list[tuple[Row, str, bool]] = []
    with suppress(UnreadableFile):  # it is raised again when the row is read, unless that is in the footer
        while (
            position < len(text) and len(rows) < 2 * SAMPLE_ROWS and (found := sieve.judge(text, position, at, False))
        ):
            written = text[position : found[0]]
            rows += [(row, written, not found[1]) for row, _ in _sample(written, at, dialect)]
            position, at, is_malformed = found[0], at + lines_in(written), is_malformed or bool(found[1])
    if not is_layout_certain(header, first := [row for row, _, _ in rows], known):
        to_columns(dialect.name, first, header, WIDTH_ADVICE)
    sound = [(row, _is_all_quoted(written, dialect)) for row, written, is_sound in rows if is_sound]
    if header.line and sound and not any(is_quoted for _, is_quoted in sound):
        return replace(dialect, quotes_all=False)
    chunk = _chunk_of([row for row, _ in sound], dialect, header, 0, text[:position], line)
    bad = {fault.line for fault in screen(chunk).bad}
    good = [(row, is_quoted) for row, is_quoted in sound if row.line not in bad]
    if not good or not (bad or is_malformed):
        return dialect
    quotes_all = all(is_quoted for _, is_quoted in good[: SAMPLE_ROWS - bool(header.line)])
    if header.line:
        return replace(dialect, quotes_all=quotes_all)
    first_good = next(written for row, written, _ in rows if row is good[0][0])
    padded = _is_padded(_sample(first_good, line, replace(dialect, nulls=("",), padded=False))[0][0])
    return replace(dialect, quotes_all=quotes_all, padded=padded)


def _is_padded(row: Row) -> bool:
    return len(row.cells) > 1 and all(cell and cell.startswith(" ") for cell in row.cells[1:])


def _from_line(data: bytes, line: int) -> bytes:
    if line == 1:
        return data
    end = next(islice(_LINE_END.finditer(data), min(line - 2, len(data)), None), None)
    return data[end.end() :] if end else b""


def _sample(text: str, line: int, dialect: Dialect) -> list[tuple[Row, int]]:
    """The first rows, up to any that is malformed."""
    rows: list[tuple[Row, int]] = []
    try:
        for row in dialect.rows(text, line, final=False):
            rows.append(row)
            if len(rows) == SAMPLE_ROWS or (len(rows) > 1 and row[1] > HEAD_BYTES):
                break
    except UnreadableFile:
        pass
    return rows


def _detect_delimiter(text: str, line: int, dialect: Dialect, usual: str, known: Sequence[str]) -> Dialect:
    """The delimiter that finds most of the table's columns, and then splits most rows alike."""
    scores = {}
    for delimiter in ",;\t|".replace(dialect.quote or "\0", ""):
        rows = [row for row, _ in _sample(text, line, replace(dialect, delimiter=delimiter))]
        title = next((i for i, row in enumerate(rows[:-1]) if row.after_blank), 0)  # has punctuation of its own
        widths = Counter(len(row.cells) for row in rows[title:] if len(row.cells) > 1)
        if not widths:
            continue
        first = len(rows[title].cells)
        alike = max(widths.values())
        if first > 1 or alike > 1 or (len(rows) == 2 and rows[1].after_blank):  # else just one value holds it
            matches = max(count_known(row, known) for row in rows[:20])
            scores[delimiter] = (matches, alike, first > 1, len(rows[0].cells) == first, delimiter == "\t")
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())] or [usual]
    if len(best) > 1:
        raise UnreadableFile(
            f"{dialect.name}, line {line}: both {best[0]!r} and {best[1]!r} could separate the fields.",
            Remedy("Set {}.", Setting("delimiter")),
        )
    return replace(dialect, delimiter=best[0])


def _last_line_end(data: bytes, limit: int) -> int:
    """The offset after the last line end before the limit, which is never inside a CRLF."""
    limit = max(limit, 0)
    feed = data.rfind(b"\n", 0, limit)
    return max(feed, data.rfind(b"\r", feed + 1, max(limit - 1, 0))) + 1


def _split(
    data: bytes, limit: int, line: int, dialect: Dialect, header: Header, sieve: Sieve | None = None
) -> tuple[Chunk | None, int]:
    """The whole rows before the limit, and how many bytes they take."""
    if not limit:
        return None, 0
    end = _regular_end(data, limit, dialect)
    if end and (columns := _split_with_arrow(data, end, dialect, header, checks_utf8=bool(sieve))):
        rows = len(columns[header.names[0]])
        memory = end + sum(column.nbytes for column in columns.values())
        place, source = partial(_place, data, end, line, dialect), partial(_regular_source, data, end, line, dialect)
        return Chunk(columns, rows, place, memory, dialect.delimiter, header, source=source), end
    text = data[:limit].decode(errors=DAMAGE)
    if not sieve:
        return _split_slowly(text, limit, line, dialect, header)
    if not (sieve.expects_faults or sieve.doubt or DAMAGED.search(text)):
        with suppress(UnreadableFile):
            return _split_slowly(text, limit, line, dialect, header)
    sifted, bad, end = sieve.sift(text, line, final=False)
    sieve.expects_faults, rest = bool(bad), sifted.encode()
    chunk, used = _split(rest, len(rest), line, dialect, header)
    assert not next(dialect.rows(rest[used:].decode(), line), None)
    if bad:
        chunk = replace(chunk or _chunk_of([], dialect, header, 0, "", line), bad=tuple(bad))
    return chunk, limit - len(text[end:].encode(errors=DAMAGE))


def _split_slowly(text: str, limit: int, line: int, dialect: Dialect, header: Header) -> tuple[Chunk | None, int]:
    found = list(dialect.rows(text, line, final=False))
    if not found:
        return None, 0 if dialect.quote and dialect.quote in text else limit
    end = len(text[: found[-1][1]].encode())
    return _chunk_of([row for row, _ in found], dialect, header, end, text, line), end


def _regular_end(data: bytes, limit: int, dialect: Dialect) -> int:
    """The last row's end, if every quote opens a field, closes one or is doubled. Otherwise 0."""
    if dialect.padded or limit > MAX_RECORD_BYTES or (dialect.escape and dialect.escape.encode() in data):
        return 0
    if not dialect.quote or dialect.quote.encode() not in data:
        return limit
    codes = np.frombuffer(data, np.uint8, limit)
    quotes = np.flatnonzero(codes == ord(dialect.quote))
    is_edge = np.zeros(256, bool)
    is_edge[list(f"{dialect.delimiter}{dialect.quote}\r\n".encode())] = True
    # Before a quote at offset 0 comes, by wrapping round, the line end at the limit.
    if not (is_edge[codes[quotes[0::2] - 1]].all() and is_edge[codes[quotes[1::2] + 1]].all()):
        return 0
    while (before := int(np.searchsorted(quotes, limit))) % 2:
        limit = _last_line_end(data, int(quotes[before - 1]) + 1)
    return limit


def _split_with_arrow(
    data: bytes, end: int, dialect: Dialect, header: Header, *, checks_utf8: bool
) -> dict[str, pa.Array] | None:
    """None if some row is blank or has another width."""
    if data.startswith(b"\xef\xbb\xbf"):  # Arrow would drop it
        return None
    width = len(header.names)
    first = _LINE_END.search(data)
    trailing = bool(first and data[: first.start()].count(dialect.delimiter.encode()) >= width)
    for count in (width, width + 1)[: 1 + trailing]:
        names = [str(i) for i in range(count)]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data).slice(0, end),
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char=dialect.quote or False,
                    newlines_in_values=bool(dialect.quote) and dialect.quote.encode() in data,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=checks_utf8,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=dialect.nulls,
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=dialect.quotes_all,
                ),
            )
        except pa.ArrowInvalid:
            continue
        columns = [column.combine_chunks() for column in table.columns]
        if any(extra.null_count < len(extra) for extra in columns[width:]) or _has_blank_row(columns):
            return None
        return dict(zip(header.names, columns, strict=False))
    return None


def _has_blank_row(columns: list[pa.Array]) -> bool:
    blank = None
    for column in columns:
        empty = pc.or_kleene(column.is_null(), pc.ascii_is_space(column))
        blank = empty if blank is None else pc.and_(blank, empty)
        if not blank.true_count:
            return False
    return True


def _place(data: bytes, end: int, line: int, dialect: Dialect, index: int) -> str:
    row, _ = next(islice(dialect.rows(data[:end].decode(), line), index, None))
    return f"{dialect.name}, line {row.line}"


def _regular_source(data: bytes, end: int, line: int, dialect: Dialect, rows: Indices) -> list[tuple[int, str]]:
    """For rows that Arrow has split. Their quotes are regular, so a row ends at a line end after an even number."""
    codes = np.frombuffer(data, np.uint8, end)
    breaks = np.flatnonzero((codes == ord("\n")) | (codes == ord("\r")))
    ends = breaks
    if dialect.quote:
        ends = breaks[np.searchsorted(np.flatnonzero(codes == ord(dialect.quote)), breaks) % 2 == 0]
    starts = np.append(0, ends[:-1] + 1)
    starts, ends = starts[ends > starts][rows], ends[ends > starts][rows]
    is_in_crlf = (codes[breaks] == ord("\n")) & (codes[breaks - 1] == ord("\r")) & (breaks > 0)
    lines = line + np.searchsorted(breaks[~is_in_crlf], starts)
    return [(at, data[a:b].decode()) for at, a, b in zip(lines.tolist(), starts.tolist(), ends.tolist(), strict=True)]


def _chunk_of(rows: list[Row], dialect: Dialect, header: Header, size: int, text: str, line: int) -> Chunk:
    """`text` holds the rows, and starts on that line."""

    def source(wanted: Indices) -> list[tuple[int, str]]:
        starts = [found.start() for found in LINE.finditer(text)]
        spans = [(lines[i], starts[lines[i] - line]) for i in wanted]
        return [(at, text[a : next(dialect.rows(text, at, position=a))[1]].rstrip("\r\n")) for at, a in spans]

    cells = to_columns(dialect.name, rows, header, WIDTH_ADVICE)
    columns = {name: pa.array(values, pa.string()) for name, values in cells.items()}
    lines = [row.line for row in rows]
    return Chunk(
        columns,
        len(rows),
        lambda i: f"{dialect.name}, line {lines[i]}",
        4 * size,
        dialect.delimiter,
        header,
        source=source,
    )
