"""Cells into a column of a given type, exactly or not at all."""

from __future__ import annotations

import base64
import uuid
from itertools import accumulate, chain
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from iceberg_orchestrate.errors import UnreadableFile
from iceberg_orchestrate.files import numbers, times
from iceberg_orchestrate.files.chunks import Cells, Chunk, Misfit, shown
from iceberg_orchestrate.files.json_records import by_key, decode
from iceberg_orchestrate.files.layout import match_names
from iceberg_orchestrate.files.profile import ITEM, present
from iceberg_orchestrate.files.text_file import Path, TextFile

_TRUE, _FALSE = ["true", "t", "yes", "y", "1"], ["false", "f", "no", "n", "0"]


def convert_column(chunk: Chunk, name: str, field: pa.Field, file: TextFile) -> pa.Array:
    cells = chunk.columns[name] if name in chunk.columns else [None] * chunk.rows
    try:
        return _convert(cells, field, (name,), file)
    except Misfit as error:
        misfit = error
    # Whole columns convert or fail at once, so the first row at fault is found by halving.
    low, high = 0, len(cells)
    while high > low:
        middle = max((low + high) // 2, low + 1)
        try:
            _convert(cells[low:middle], field, (name,), file)
            low = middle
        except Misfit as error:
            misfit, high = error, middle
            if high - low == 1:
                break
    value = "a missing value" if misfit.value is None else shown(misfit.value)
    column = ".".join(misfit.path).replace(f".{ITEM}", ITEM)
    raise UnreadableFile(f"{chunk.place(min(low, len(cells) - 1))}, column {shown(column)}: {value} {misfit}")


def _convert(cells: Cells, field: pa.Field, path: Path, file: TextFile, absent: int = 0) -> pa.Array:
    """`absent` is how many cells are null only because the struct around them is."""
    try:
        try:
            column = (_nested if pa.types.is_nested(field.type) else _scalars)(cells, field.type, path, file)
        except (UnicodeError, orjson.JSONEncodeError):
            raise Misfit("holds half of a surrogate pair, which is not text. Correct it.") from None
        if not field.nullable and column.null_count > absent:
            raise Misfit("is not allowed, because the column is required. Fill it in.")
        return column
    except Misfit as error:
        if not error.path:
            if len(cells) > 1 and len(path) > 1 and not absent:  # within a list, find the item too
                for index in range(min(len(cells), 100)):
                    _convert(cells[index : index + 1], field, path, file)
            error.path = path
            if len(cells):
                first = cells[0] if isinstance(cells, list) else cells[0].as_py()
                error.value = _json_text(first, safe=True).encode() if isinstance(first, dict | list) else first
        raise


def _json_text(value: Any, *, safe: bool = False) -> str:
    if safe:
        return "an object" if isinstance(value, dict) else "an array"
    return orjson.dumps(value, default=orjson.Fragment).decode()


def _scalars(cells: Cells, target: pa.DataType, path: Path, file: TextFile) -> pa.Array:
    if not isinstance(cells, list):
        return _parse(cells, target, path, file)
    classes = set(map(type, cells))
    if classes & {bool, dict, list}:
        cells = [_json_text(v) if isinstance(v, bool | dict | list) else v for v in cells]
    if bytes in classes and _is_number(target):  # a real number has a point, whatever the file's text has
        literals = pa.array(
            [None if type(v) is str else v for v in cells] if classes & {str, bool, dict, list} else cells, pa.string()
        )
        column = numbers.parse_plain(literals, target)
        column = numbers.parse_number(_without_nan(literals, target), target, ".") if column is None else column
        if classes <= {bytes, type(None)}:
            return column
        text = pa.array([v if type(v) is str else None for v in cells], pa.string())
        return pc.coalesce(column, _parse(text, target, path, file))
    text = pa.array(cells, pa.string())
    if file.is_json and file.options.null_values:
        text = pc.if_else(pc.is_in(text, pa.array(file.options.null_values)), None, text)
    return _parse(text, target, path, file)


def _is_number(target: pa.DataType) -> bool:
    return bool(pa.types.is_integer(target) or pa.types.is_floating(target) or pa.types.is_decimal(target))


def _without_nan(text: pa.Array, target: pa.DataType) -> pa.Array:
    """NaN is a value of floating-point columns. In the others it can only mean that there is none."""
    if pa.types.is_floating(target) or not any(nan in numbers.characters(text) for nan in (b"NaN", b"nan")):
        return text
    return pc.if_else(pc.is_in(text, pa.array(["NaN", "nan"])), None, text)


def _parse(text: pa.Array, target: pa.DataType, path: Path, file: TextFile) -> pa.Array:
    options = file.options
    if pa.types.is_string(target) or pa.types.is_large_string(target):
        return (pc.utf8_trim_whitespace(text) if options.trim else text).cast(target)
    if text.null_count == len(text):
        return pa.nulls(len(text), target)
    if _is_number(target):
        return _parse_numbers(text, target, path, file)
    text = _without_nan(present(text, options), target)
    if pa.types.is_date(target) or pa.types.is_timestamp(target):
        return times.parse_moment(text, target, options, lambda: file.date_order(path))
    if pa.types.is_time(target):
        return times.parse_time(text, target)
    if pa.types.is_boolean(target):
        index = pc.index_in(pc.ascii_lower(text), pa.array(_TRUE + _FALSE))
        if index.null_count > text.null_count:
            raise Misfit("is not true or false. Correct it, or add it to null_values.")
        return pc.less(index, len(_TRUE))
    is_uuid = target == pa.uuid()
    try:
        if is_uuid:
            return pa.array([v and uuid.UUID(v).bytes for v in text.to_pylist()], pa.binary(16)).cast(target)
        return pa.array([v and _bytes(v) for v in text.to_pylist()], target)
    except (ValueError, TypeError, pa.ArrowNotImplementedError):
        what = "a UUID" if is_uuid else f"{target} in Base64, or in hexadecimal after \\x"
        raise Misfit(f"is not {what}. Correct it, or add it to null_values.") from None


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text[2:]) if text.startswith("\\x") else base64.b64decode(text, validate=True)


def _parse_numbers(text: pa.Array, target: pa.DataType, path: Path, file: TextFile) -> pa.Array:
    content = numbers.characters(text)
    if file.options.null_values is not None or content.translate(None, b"0123456789.") or not _all_filled(text):
        text = _without_nan(present(text, file.options), target)
    point, comma = b"." in content, b"," in content
    if not comma and (not point or file.assumes_point() or file.decimal_mark(path)[0] == "."):
        column = numbers.parse_plain(text, target)
        if column is not None:
            if point and not file.profile:
                file.read_with_point.add(path)
            return column
    mark, sure = file.decimal_mark(path) if point or comma else (".", True)
    column = numbers.parse_number(text, target, mark)
    other = numbers.OTHER_MARK[mark]
    if not sure and not pa.types.is_integer(target) and numbers.any_match(text, rf"[^.,]*[{other}]\d{{3}}"):
        raise Misfit(f"could have {other!r} as its decimal mark or between thousands. Set decimal to '.' or ','.")
    return column


def _all_filled(text: pa.Array) -> bool:
    return bool(pc.min(pc.binary_length(text)).as_py())


def _nested(cells: Cells, target: pa.DataType, path: Path, file: TextFile) -> pa.Array:
    is_struct, is_map = pa.types.is_struct(target), pa.types.is_map(target)
    cls = dict if is_struct or is_map else list
    values = cells if isinstance(cells, list) else cells.to_pylist()
    if str in set(map(type, values)):  # JSON inside a cell
        text = present(pa.array([v if isinstance(v, str) else None for v in values], pa.string()), file.options)
        values = [_embedded(t) if isinstance(v, str) else v for v, t in zip(values, text.to_pylist(), strict=True)]
    if set(map(type, values)) - {cls, type(None)}:
        raise Misfit(f"is not a JSON {'object' if cls is dict else 'array'}, as the column needs. Correct it.")
    mask = pa.array([value is None for value in values], pa.bool_())
    if is_struct:
        columns = by_key(values)
        keys = {name: key for key, name in match_names(columns, target.names).items()}
        if unknown := keys.keys() - set(target.names):
            raise Misfit(f"has the key {shown(min(unknown))}, which the column lacks. Remove it, or add that field.")
        children = []
        for member in target:
            key = keys.get(member.name, member.name)
            child = columns.get(key, [None] * len(values))
            children.append(_convert(child, member, (*path, key), file, mask.true_count))
        return pa.StructArray.from_arrays(children, fields=list(target), mask=mask)
    offsets = pa.array(accumulate((len(value or ()) for value in values), initial=0), pa.int32())
    filled = list(filter(None, values))
    if is_map:
        names = _convert(list(chain.from_iterable(filled)), target.key_field, (*path, "key"), file)
        items = _convert([v for value in filled for v in value.values()], target.item_field, (*path, ITEM), file)
        return pa.MapArray.from_arrays(offsets, names, items, type=target, mask=mask)
    items = _convert(list(chain.from_iterable(filled)), target.value_field, (*path, ITEM), file)
    return pa.ListArray.from_arrays(offsets, items, type=pa.list_(target.value_field), mask=mask).cast(target)


def _embedded(text: str | None) -> Any:
    try:
        value, end = (None, 0) if text is None else decode(text)
    except ValueError as error:
        raise Misfit(f"is not valid JSON ({error}). Correct it.") from None
    if end < len(text or ""):
        raise Misfit("has more after its JSON value. Correct it.")
    return value
