"""Cells into a column of a given type, exactly or not at all."""

from __future__ import annotations

import base64
import uuid
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import Remedy, Setting, UnreadableFile
from ..kernels.arrays import nested
from ..spec.arrow_types import member_names
from ..spec.arrow_versions import UUID
from . import numbers, times
from .chunks import CORRECT_OR_NULL, Cells, Chunk, Misfit, by_key, shown
from .json_records import as_json, decode
from .layout import match_names
from .profile import ITEM, present
from .text_file import Path, TextFile

_TRUE, _FALSE = ["true", "t", "yes", "y", "1"], ["false", "f", "no", "n", "0"]


def column_of(chunk: Chunk, name: str, field: pa.Field, file: TextFile) -> pa.Array:
    """Raises Misfit."""
    if chunk.as_written and name in chunk.columns:
        with suppress(Misfit):
            if not (chunk.rounded and "decimal" in str(field.type)):
                return convert_cells(chunk.columns[name], field, (name,), file)
    return convert_cells(_as_written(chunk, name), field, (name,), file)


def _as_written(chunk: Chunk, name: str) -> Cells:
    columns = chunk.as_written() if chunk.as_written and name in chunk.columns else chunk.columns
    return columns[name] if name in columns else [None] * chunk.rows


def convert_column(chunk: Chunk, name: str, field: pa.Field, file: TextFile) -> pa.Array:
    if name in chunk.converted:
        column, holds_for = chunk.converted[name]
        if column.type == field.type and holds_for(file):
            return column
    try:
        return column_of(chunk, name, field, file)
    except Misfit as error:
        misfit = error
    cells = _as_written(chunk, name)
    # Whole columns convert or fail at once, so the first row at fault is found by halving.
    low, high = 0, len(cells)
    while high > low:
        middle = max((low + high) // 2, low + 1)
        try:
            convert_cells(cells[low:middle], field, (name,), file)
            low = middle
        except Misfit as error:
            misfit, high = error, middle
            if high - low == 1:
                break
    column, value = blame(misfit.path, misfit.value)
    place = chunk.place(min(low, len(cells) - 1))
    raise UnreadableFile(f"{place}, column {column}: {value} {misfit}", misfit.remedy)


def blame(path: Path, value: Any) -> tuple[str, str]:
    """The column and the value, for a message."""
    return shown(".".join(path).replace(f".{ITEM}", ITEM)), "a missing value" if value is None else shown(value)


def convert_cells(cells: Cells, field: pa.Field, path: Path, file: TextFile, absent: int = 0) -> pa.Array:
    """`absent` is how many cells are null only because the struct around them is."""
    try:
        is_parsed = not isinstance(cells, list) and not pa.types.is_string(cells.type)
        convert = _from_parsed if is_parsed else _nested if pa.types.is_nested(field.type) else _scalars
        column = convert(cells, field.type, path, file)
        if not field.nullable and column.null_count > absent:
            raise Misfit("is not allowed, because the column is required. Fill it in.", where=column.is_null())
        return column
    except Misfit as error:
        if not error.path:
            if isinstance(cells, list) and len(cells) > 1 and len(path) > 1 and not absent:
                for cell in cells[:100]:  # within a list, find the item too
                    convert_cells([cell], field, path, file)
            error.path = path
            if len(cells):
                error.value = cells[0] if isinstance(cells, list) else cells[0].as_py()
        raise


def _from_parsed(values: pa.Array, target: pa.DataType, path: Path, file: TextFile) -> pa.Array:
    """JSON values that Arrow has parsed. On a Misfit the caller starts again from the values as they were written."""
    source, types = values.type, pa.types
    if values.null_count == len(values):
        return convert_cells([None] * len(values), pa.field("", target), path, file)
    if types.is_struct(source) and types.is_struct(target):
        return _struct(
            dict(zip(member_names(source), values.flatten(), strict=True)), values.is_null(), target, path, file
        )
    if types.is_list(source) and types.is_list(target):
        items = convert_cells(values.flatten(), target.value_field, (*path, ITEM), file)
        return pa.ListArray.from_arrays(values.offsets, items, type=target, mask=values.is_null())
    if source == target:
        return values
    if _is_number(source) and _is_number(target):
        return _literals(values.cast(pa.string()), target)
    raise Misfit


def _literals(text: pa.Array, target: pa.DataType) -> pa.Array:
    """Numbers that the format itself calls numbers: they have a point, whatever the file's text has."""
    column = numbers.parse_plain(text, target)
    return numbers.parse_number(_without_nan(text, target), target, ".") if column is None else column


def _scalars(cells: Cells, target: pa.DataType, path: Path, file: TextFile) -> pa.Array:
    if isinstance(cells, list):
        classes = set(map(type, cells)) - {type(None)}
        if classes & {bool, dict, list}:
            cells = [as_json(v) if isinstance(v, bool | dict | list) else v for v in cells]
        if classes == {bytes} and _is_number(target):
            return _literals(pa.array(cells, pa.string()), target)
        if bytes in classes and _is_number(target):
            real, written = (pa.array([v if type(v) is c else None for v in cells], pa.string()) for c in (bytes, str))
            return pc.coalesce(_literals(real, target), _parse(written, target, path, file))
        cells = pa.array(cells, pa.string())
    if file.is_json and file.options.null_values:
        cells = pc.if_else(pc.is_in(cells, pa.array(file.options.null_values)), None, cells)
    return _parse(cells, target, path, file)


def _is_number(target: pa.DataType) -> bool:
    return bool(pa.types.is_integer(target) or pa.types.is_floating(target) or pa.types.is_decimal(target))


def _without_nan(text: pa.Array, target: pa.DataType) -> pa.Array:
    """NaN is a value of floating-point columns. In the others it can only mean that there is none."""
    if pa.types.is_floating(target) or b"a" not in numbers.characters(text):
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
            raise Misfit("is not true or false.", CORRECT_OR_NULL, pc.and_(text.is_valid(), index.is_null()))
        return pc.less(index, len(_TRUE))
    is_uuid = target == UUID
    try:
        if is_uuid:
            return pa.array([v and uuid.UUID(v).bytes for v in text.to_pylist()], pa.binary(16)).cast(target)
        return pa.array([v and _bytes(v) for v in text.to_pylist()], target)
    except (ValueError, TypeError, pa.ArrowNotImplementedError):
        what = "a UUID" if is_uuid else f"{target} in Base64, or in hexadecimal after \\x"
        raise Misfit(f"is not {what}.", CORRECT_OR_NULL) from None


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text[2:]) if text.startswith("\\x") else base64.b64decode(text, validate=True)


def _parse_numbers(text: pa.Array, target: pa.DataType, path: Path, file: TextFile) -> pa.Array:
    content = numbers.characters(text)
    point, comma = b"." in content, b"," in content
    if not comma and (not point or file.assumes_point() or file.decimal_mark(path)[0] == "."):
        # Arrow takes long to fail, so it gets the raw text only when that has nothing but numbers in it.
        is_clean = not (content.translate(None, b"0123456789.-") or file.options.null_values)
        cleaned = text if is_clean else _without_nan(present(text, file.options), target)
        if (column := numbers.parse_plain(cleaned, target)) is not None:
            if point and not file.profile:
                file.read_with_point.add(path)
            return column
    text = _without_nan(present(text, file.options), target)
    mark, sure = file.decimal_mark(path) if point or comma else (".", True)
    column = numbers.parse_number(text, target, mark)
    # 1,234 is a whole number only with a thousands separator; 1.000 is one either way.
    doubt, digits = (mark, "000") if pa.types.is_integer(target) else (numbers.OTHER_MARK[mark], r"\d{3}")
    if not sure and numbers.any_match(text, rf"\D?[1-9]\d{{0,2}}[{doubt}]{digits}"):
        raise Misfit(
            f"could have {doubt!r} as its decimal mark or between thousands.",
            Remedy("Set {} to '.' or ','.", Setting("decimal")),
        )
    return column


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
        return _struct(dict(by_key(values)), mask, target, path, file)
    offsets = pa.array(accumulate((len(value or ()) for value in values), initial=0), pa.int32())
    filled = list(filter(None, values))
    if is_map:
        names = convert_cells(list(chain.from_iterable(filled)), target.key_field, (*path, "key"), file)
        items = convert_cells([v for value in filled for v in value.values()], target.item_field, (*path, ITEM), file)
        return nested(target, [names, items], offsets.to_numpy(), mask)
    items = convert_cells(list(chain.from_iterable(filled)), target.value_field, (*path, ITEM), file)
    return pa.ListArray.from_arrays(offsets, items, type=pa.list_(target.value_field), mask=mask).cast(target)


def _struct(columns: dict[str, Cells], mask: pa.Array, target: pa.DataType, path: Path, file: TextFile) -> pa.Array:
    keys = {name: key for key, name in match_names(columns, member_names(target)).items()}
    unknown = keys.keys() - set(member_names(target))
    if file.new_keys is not None:
        file.new_keys |= unknown
    elif unknown:
        raise Misfit(f"has the key {shown(min(unknown))}, which the column lacks. Remove it, or add that field.")
    children = []
    for member in target:
        key = keys.get(member.name, member.name)
        children.append(
            convert_cells(columns.get(key, [None] * len(mask)), member, (*path, key), file, mask.true_count)
        )
    return pa.StructArray.from_arrays(children, fields=list(target), mask=mask)


def _embedded(text: str | None) -> Any:
    try:
        value, end = (None, 0) if text is None else decode(text)
    except ValueError as error:
        raise Misfit(f"is not valid JSON ({error}). Correct it.") from None
    if end < len(text or ""):
        raise Misfit("has more after its JSON value. Correct it.")
    return value
