"""JSON objects, one after another (JSON Lines) or in an array, as columns of values."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from iceberg_orchestrate.errors import UnreadableFile
from iceberg_orchestrate.files.chunks import MAX_NESTING, MAX_RECORD_BYTES, Chunk, check_width, shown, too_long
from iceberg_orchestrate.files.encodings import utf8_blocks
from iceberg_orchestrate.files.options import ReadOptions
from iceberg_orchestrate.files.sources import InputFile

_CHUNK_CELLS = 1 << 20
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels"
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
    if text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            children = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
            level = [child for child in children if isinstance(child, dict | list)]
        if level:
            raise ValueError(_TOO_DEEP)
    return value, end


def by_key(objects: list[Any]) -> dict[str, list[Any]]:
    """The values of each key, with None where an object lacks it or is None."""
    objects = [item or {} for item in objects] if None in objects else objects
    keys = dict.fromkeys(chain.from_iterable(objects))
    return {key: [item.get(key) for item in objects] for key in keys}


def read_json(file: InputFile, options: ReadOptions) -> Iterator[Chunk]:
    with file.open() as stream:
        text, line, state, seen = "", 1, "start", False

        def place(text: str, line: int, offset: int) -> str:
            return f"{file.name}, line {line + text.count(chr(10), 0, offset)}"

        for block in chain(utf8_blocks(stream, file.name, options.encoding), [None]):
            text += block.decode() if block else ""
            records: list[Any] = []
            starts: list[int] = []
            keys: set[str] = set()
            at, position = partial(place, text, line), 0
            while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
                character, end, seen = text[position], position + 1, True
                if character not in _GRAMMAR[state]:
                    raise UnreadableFile(
                        f"{at(position)}: expected {' or '.join(map(repr, _GRAMMAR[state]))}, not "
                        f"{shown(text[position : position + 20])}. The file must be JSON objects, one a line or "
                        "in an array. If it is not JSON, set format."
                    )
                if character == "{":
                    try:
                        record, end = decode(text, position)
                    except json.JSONDecodeError as error:
                        if block is not None and text.find("\n", error.pos) < 0:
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
                    if len(records) * len(keys) > _CHUNK_CELLS or len(keys) > 1000:
                        check_width(at(position), len(keys))
                        if len(records) * len(keys) > _CHUNK_CELLS:
                            yield _chunk_of(records, starts, at, end)
                            records, starts, keys = [], [], set()
                position, state = end, _GRAMMAR[state][character]
            if len(text) - position > MAX_RECORD_BYTES:
                raise too_long(at(position), "Rows must be objects at the top level, or in an array there.")
            if records:
                yield _chunk_of(records, starts, at, position)
            text, line = text[position:], line + text.count("\n", 0, position)
        if state != "start" or not seen:
            what = "ends before its array is closed" if seen else "is empty"
            raise UnreadableFile(f"{file.name}, line {line}: the file {what}. Check that it is whole.")


def _chunk_of(records: list[Any], starts: list[int], at: partial[str], end: int) -> Chunk:
    columns = by_key(records)
    memory = 4 * (end - starts[0]) + 8 * len(records) * len(columns)
    return Chunk(dict(columns), len(records), lambda index: at(starts[index]), memory)
