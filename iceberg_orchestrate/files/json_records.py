"""JSON objects, one after another (JSON Lines) or in an array, as columns of values."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, chain, compress, repeat
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ..errors import Remedy, Setting, UnreadableFile
from .chunks import (
    MAX_NESTING,
    MAX_RECORD_BYTES,
    Cells,
    Chunk,
    Fault,
    Indices,
    Screen,
    by_key,
    check_width,
    printable,
    shown,
    too_long,
    without_rows,
)
from .encodings import DAMAGE, DAMAGED, NOT_UTF8, utf8_blocks
from .options import ReadOptions
from .sources import InputFile

SAMPLE_BYTES = 64 << 10
_CHUNK_CELLS = 1 << 20
_SHAPE_KEYS = 500
_TOKEN = re.compile(r"[^ \t\r\n\ufeff]")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ALL_BUT_BRACKETS = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"?|[^"{}\[\]]++)++')
_ARROW_ONLY = r"[:,\[]\s*(-?Inf[^i]|-NaN)"  # not JSON, even to Python
_TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels"
_INSIDE_VALUE = re.compile(r'[ \t]+\S|[\]},]|"(?:[^"\\]|\\.)*"\s*:')  # how a line within a longer value starts
# For each state of the top level, the state that a character leads to. "{" stands for a whole object.
_GRAMMAR = {
    "start": {"{": "start", "[": "opened"},
    "opened": {"{": "item", "]": "start"},
    "item": {",": "comma", "]": "start"},
    "comma": {"{": "item"},
}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f"the key {shown(Counter(key for key, _ in pairs).most_common(1)[0][0])} appears twice")
    return values


# The standard parser, because it alone gives a number's digits as written and can stop in the middle of a text.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=str.encode, parse_float=str.encode, parse_constant=str.encode
)


def decode(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that starts here, and where it ends. Raises ValueError."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:  # how deep the parser gets before it gives up depends on Python's version
        _require_shallow(text, start, error.pos)
        raise
    _require_shallow(text, start, end)
    if _SURROGATE.search(text, start, end):
        try:
            as_json(value)
        except orjson.JSONEncodeError:
            raise ValueError("a string holds half of a surrogate pair") from None
    return value, end


def _require_shallow(text: str, start: int, end: int) -> None:
    if text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING:
        brackets = _ALL_BUT_BRACKETS.sub("", text[start:end])
        if max(accumulate(1 if bracket in "{[" else -1 for bracket in brackets), default=0) > MAX_NESTING:
            raise ValueError(_TOO_DEEP) from None


def as_json(value: Any) -> str:
    return orjson.dumps(value, default=orjson.Fragment).decode()


def read_json(file: InputFile, is_lines: bool, options: ReadOptions, screen: Screen | None) -> Generator[Chunk]:
    """Python parses a little and notes its shape. Arrow then parses every block of lines that has that shape.

    Chunks are screened here, so that a bad row adds nothing to the shape.
    """
    screened = screen or (lambda chunk: chunk)
    with file.open() as stream:
        parser, shape = _Parser(file.name, by_line=bool(screen), is_lines=is_lines), pa.struct([])
        for block in utf8_blocks(stream, file.name, options.encoding, keeps_damage=bool(screen)):
            start = block.find(b"\n", 0 if shape else SAMPLE_BYTES) + 1
            end = max(block.rfind(b"\n") + 1, start)
            for piece in (block[:start], block[start:end], block[end:]):
                if parser.is_between_records():
                    lines = range(parser.line, parser.line + piece.count(b"\n"))
                    if chunk := _parse_with_arrow(piece, shape, file.name, lines):
                        parser.line, parser.open_line = lines.stop, None
                    elif screen and parser.by_line and (found := _around_bad_lines(piece, shape, parser, screen)):
                        chunk, parser = found
                    if chunk:
                        yield screened(chunk)
                        continue
                for chunk in map(screened, parser.feed(piece.decode(errors=DAMAGE))):
                    shape = _widened(shape, chunk) if parser.state == "start" else shape
                    yield chunk
        yield from map(screened, parser.feed("", final=True))


@dataclass
class _Parser:
    name: str
    line: int = 1  # of the start of `rest`
    rest: str = ""
    state: str = "start"
    seen: bool = False
    by_line: bool = False  # bad lines are set aside, for as long as no value has taken several lines
    is_lines: bool = False  # the file is said to be JSON Lines
    open_line: int | None = None  # the line before, if it was bad and left a bracket open
    ever_open: int | None = None  # the last such line

    def is_between_records(self) -> bool:
        return self.state == "start" and not self.rest

    def feed(self, more: str, *, final: bool = False) -> Iterator[Chunk]:
        text, position = self.rest + more, 0
        at = partial(_place, self.name, text, self.line)
        records: list[Any] = []
        starts: list[int] = []
        keys: set[str] = set()
        bad: list[Fault] = []
        checked = counted = 0  # the lines before `checked` are sound, and `counted` is on `line`
        line, is_damaged = self.line, not text.isascii() and DAMAGED.search(text)
        while token := _TOKEN.search(text, position):
            known = None
            if self.by_line and token.start() >= checked:
                position = max(text.rfind("\n", position, token.start()) + 1, position)
                line, counted = line + text.count("\n", counted, position), position
                if not (verdict := self._judge(text, position, token.start(), line, final)):
                    break
                checked, found = verdict
                if isinstance(found, Fault):
                    bad.append(found)
                    position, self.seen = checked, True
                    continue
                known = found
            character, position, end, self.seen = token[0], token.start(), token.end(), True
            if character not in _GRAMMAR[self.state]:
                raise UnreadableFile(
                    f"{at(position)}: expected {' or '.join(map(repr, _GRAMMAR[self.state]))}, not "
                    f"{shown(text[position : position + 20])}. The file must be JSON objects, one a line or "
                    "in an array.",
                    Remedy("If it is not JSON, set {}.", Setting("format")),
                )
            if character == "{":
                try:
                    record, end = known or decode(text, position)
                    if not known and is_damaged and DAMAGED.search(text, position, end):
                        raise ValueError("the text is not UTF-8")
                except json.JSONDecodeError as error:
                    if not final and text.find("\n", error.pos) < 0:
                        break  # the rest of it may be in the next block
                    where = at(min(error.pos, len(text.rstrip())))
                    raise UnreadableFile(f"{where}: this is not valid JSON ({error.msg}). Correct it.") from error
                except ValueError as error:
                    raise UnreadableFile(f"{at(position)}: {error}. Correct the record.") from error
                if end - position > MAX_RECORD_BYTES:
                    break
                records.append(record)
                starts.append(position)
                keys.update(record)
                if len(records) * len(keys) > _CHUNK_CELLS:
                    check_width(at(position), len(keys))
                    yield _chunk_of(records, text, starts, at, end, self.line)
                    records, starts, keys = [], [], set()
            position, self.state = end, _GRAMMAR[self.state][character]
        else:
            position = max(text.rfind("\n") + 1, position) if self.by_line else len(text)
        if len(text) - position > MAX_RECORD_BYTES:
            raise too_long(at(position), "Rows must be objects at the top level, or in an array there.")
        if records:
            check_width(at(starts[-1]), len(keys))
            yield replace(_chunk_of(records, text, starts, at, position, self.line), bad=tuple(bad))
        elif bad:
            yield Chunk({}, 0, at, position, bad=tuple(bad))
        self.rest, self.line = text[position:], self.line + text.count("\n", 0, position)
        if final and (self.state != "start" or not self.seen):
            what = "ends before its array is closed" if self.seen else "is empty"
            raise UnreadableFile(f"{self.name}, line {self.line}: the file {what}. Check that it is whole.")

    def _judge(
        self, text: str, start: int, first: int, line: int, final: bool
    ) -> tuple[int, Fault | tuple[Any, int] | None] | None:
        """Where the line ends, with its fault, or else with its record if that is all it has. None to wait for more."""
        if not self.seen and (text[first] == "<" or not (self.is_lines or text[first] == "{")):
            self.by_line = False
            return start, None
        end = text.find("\n", first)
        if end < 0 and not final:
            self.by_line = len(text) - start <= MAX_RECORD_BYTES
            return None if self.by_line else (start, None)
        end = len(text) if end < 0 else end
        written = text[start:end].removesuffix("\r")
        if self.open_line and _INSIDE_VALUE.match(written):
            raise self._not_a_line(self.open_line)
        self.open_line = None
        try:
            value, stop = decode(written, first - start)
            if not written.isascii() and DAMAGED.search(written):
                reason = NOT_UTF8
            elif isinstance(value, dict) and not _TOKEN.search(written, stop):
                return end, (value, start + stop)
            elif _is_records(written):
                return end, None
            elif _TOKEN.search(written, stop):
                reason = "The line has more after its JSON value."
            else:
                reason = "The line is not a JSON object."
        except ValueError as error:
            problem = getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")
            reason = NOT_UTF8 if DAMAGED.search(written) else f"The line is not valid JSON ({problem})."
        depth = sum(1 if bracket in "{[" else -1 for bracket in _ALL_BUT_BRACKETS.sub("", written))
        if depth > 0:
            goes_on = text[first] == "[" or written.rstrip().endswith("[")
            try:
                goes_on = goes_on or decode(text, first)[1] > end
            except json.JSONDecodeError as error:
                if not final and text.find("\n", error.pos) < 0:
                    return None
            except ValueError:
                pass
            if goes_on:
                self.by_line = False
                return start, None
            self.open_line = self.ever_open = line
        if "\r" in written.strip() or (depth < 0 and self.ever_open):
            raise self._not_a_line(self.ever_open or line)
        return end, Fault(line, printable(written), reason)

    def _not_a_line(self, line: int) -> UnreadableFile:
        return UnreadableFile(
            f"{self.name}, line {line}: this is not valid JSON, and its end is not certain. Correct it."
        )


def _is_records(line: str) -> bool:
    try:
        list(_Parser("").feed(line, final=True))
    except UnreadableFile:
        return False
    return True


def _place(name: str, text: str, line: int, offset: int) -> str:
    line += text.count("\n", 0, offset)
    return f"{name}, line {line}"


def _chunk_of(records: list[Any], text: str, starts: list[int], at: Callable[[int], str], end: int, line: int) -> Chunk:
    def source(rows: Indices) -> list[tuple[int, str]]:
        lines = list(accumulate(map(text.count, repeat("\n"), [0, *starts], starts), initial=line))
        return [(lines[row + 1], text[starts[row] : decode(text, starts[row])[1]]) for row in rows.tolist()]

    columns = by_key(records)
    memory = 4 * (end - starts[0]) + 8 * len(records) * len(columns)
    return Chunk(
        dict(columns),
        len(records),
        lambda index: at(starts[index]),
        memory,
        records=lambda: [decode(text, start)[0] for start in starts],
        source=source,
    )


def _widened(shape: pa.StructType, chunk: Chunk) -> pa.StructType:
    """The shape that also holds this chunk. It is empty if a key has values of different kinds."""
    try:
        found = pa.schema((key, _shape_of(values)) for key, values in chunk.columns.items())
        merged = pa.struct(pa.unify_schemas([pa.schema(shape), found], promote_options="permissive"))
    except (ValueError, TypeError):
        return pa.struct([])
    return merged if str(merged).count(":") <= _SHAPE_KEYS else pa.struct([])


def _shape_of(values: list[Any]) -> pa.DataType:
    values = [value for value in values if value is not None]
    (cls,) = set(map(type, values)) or {type(None)}
    if cls is dict:
        if len(set(chain.from_iterable(values))) > _SHAPE_KEYS:
            raise ValueError("too many keys")
        return pa.struct((key, _shape_of(items)) for key, items in by_key(values).items())
    if cls is list:
        return pa.list_(_shape_of(list(chain.from_iterable(values))))
    if cls is bytes:
        return pa.float64() if b"".join(values).translate(None, b"-0123456789") else pa.int64()
    return {str: pa.string(), bool: pa.bool_()}.get(cls, pa.null())


def _parse_with_arrow(data: bytes, shape: pa.StructType, name: str, lines: Sequence[int]) -> Chunk | None:
    """None unless the data is whole lines of that shape, and Arrow reads them as Python would."""
    if not (shape and len(data) >= SAMPLE_BYTES and data.startswith(b"{") and data.endswith(b"\n")):
        return None
    codes = np.frombuffer(data, np.uint8)
    starts = np.flatnonzero(codes == ord("\n"))[:-1] + 1
    described, whole = str(shape), pa.array([data])
    if (codes[starts] != ord("{")).any() or len(starts) * described.count(":") > 16 * _CHUNK_CELLS:
        return None
    rounded = "double" in described and _has_fraction_of(16, whole)
    if (rounded and _has_fraction_of(18, whole)) or pc.match_substring_regex(whole, _ARROW_ONLY).true_count:
        return None
    try:
        table = pyarrow.json.read_json(
            pa.py_buffer(data),
            parse_options=pyarrow.json.ParseOptions(pa.schema(shape), unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    if len(table) != len(starts) + 1 or any(map(_is_too_large, table.columns)):
        return None

    def records() -> list[dict[str, Any]]:
        return [decode(text)[0] for text in data.decode().split("\n")[:-1]]

    def source(rows: Indices) -> list[tuple[int, str]]:
        edges = np.concatenate([[0], starts, [len(data)]])
        spans = zip(rows.tolist(), edges[rows].tolist(), edges[rows + 1].tolist(), strict=True)
        return [(int(lines[row]), data[a : b - 1].decode().removesuffix("\r")) for row, a, b in spans]

    def as_written() -> dict[str, Cells]:
        return dict(by_key(records()))

    columns = {key: column.combine_chunks() for key, column in zip(table.column_names, table.columns, strict=True)}
    memory = len(data) + table.nbytes
    return Chunk(
        columns,
        len(table),
        lambda i: f"{name}, line {lines[i]}",
        memory,
        as_written=cache(as_written),
        rounded=rounded,
        records=records,
        source=source,
    )


def _around_bad_lines(
    data: bytes, shape: pa.StructType, parser: _Parser, screen: Screen
) -> tuple[Chunk, _Parser] | None:
    """Arrow's reading of the lines that have the shape, if all the others are bad; and the parser after them."""
    if not (shape and len(data) >= SAMPLE_BYTES and data.endswith(b"\n")):
        return None
    lines = data.split(b"\n")[:-1]
    try:
        usual = np.asarray(pc.match_substring_regex(pa.array(lines), f"^{_pattern(shape)}\r?$"))
    except pa.ArrowInvalid:  # the pattern is too large
        return None
    if usual.all() or usual.mean() < 0.5:
        return None
    # The parser sees the other lines in their places, with one empty object for each run of usual ones.
    others = [b""] * len(lines)
    for index in np.flatnonzero(~usual | ~np.append(False, usual[:-1])).tolist():
        others[index] = b"{}" if usual[index] else lines[index]
    after, bad = replace(parser), []
    try:
        chunks = list(after.feed(b"\n".join([*others, b""]).decode(errors=DAMAGE)))
    except UnreadableFile:
        return None
    for chunk in chunks if after.by_line else ():
        found = chunk.source(np.arange(chunk.rows)) if chunk.source else []
        chunk = screen(without_rows(chunk, {i: "" for i, (at, _) in enumerate(found) if usual[at - parser.line]}))
        if chunk.rows:
            return None
        bad += [fault for fault in chunk.bad if not usual[fault.line - parser.line]]
    if not (after.by_line and after.is_between_records()):
        return None
    kept = b"\n".join([*compress(lines, usual.tolist()), b""])
    parsed = _parse_with_arrow(kept, shape, parser.name, (parser.line + np.flatnonzero(usual)).tolist())
    return (replace(parsed, bad=tuple(bad)), after) if parsed else None


def _pattern(kind: pa.DataType) -> str:
    """About what a value of this shape looks like. It is only a hint, since Arrow then checks the lines."""
    if pa.types.is_struct(kind):
        members = "|".join(f"{re.escape(json.dumps(f.name))} ?: ?(?:null|{_pattern(f.type)})" for f in kind) or "x"
        return rf"\{{(?: ?(?:{members}) ?,?)*\}}"
    if pa.types.is_list(kind):
        return rf"\[(?: ?(?:null|{_pattern(kind.value_type)}) ?,?)*\]"
    whole = r"-?(?:0|[1-9]\d{0,18})"
    scalars = {"string": r'"(?:[^"\\]|\\.)*"', "bool": "true|false", "int64": whole, "double": r"-?\d[\d.eE+-]*"}
    return scalars.get(str(kind), "null")


def _is_too_large(column: pa.ChunkedArray) -> bool:
    """Whether it has doubles that may have been whole numbers, and been rounded."""
    if pa.types.is_struct(column.type):
        return any(map(_is_too_large, column.flatten()))
    if pa.types.is_list(column.type):
        return _is_too_large(pc.list_flatten(column))
    return bool(pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53)


def _has_fraction_of(digits: int, data: pa.Array) -> bool:
    """Whether some number with a point has this many significant digits."""
    forms = [rf"[1-9]\d{{{before - 1}}}\.\d{{{digits - before}}}" for before in range(1, digits + 1)]
    return bool(pc.match_substring_regex(data, "|".join([*forms, rf"\.0*[1-9]\d{{{digits - 1}}}"])).true_count)
