"""Many files of any format as one stream of batches with one schema."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InvalidArgument, UnreadableFile, did_you_mean
from .chunks import Chunk, log
from .convert import convert_column
from .delimited import read_delimited
from .excel import read_excel
from .json_records import read_json
from .layout import match_names
from .options import ReadOptions
from .sources import InputFile, Sources, resolve
from .text_file import TextFile, infer_type
from .typed import TYPED_FORMATS, typed_batches, typed_schema

KEPT_BYTES = 128 << 20  # files that fit in this much, all together, are not read again after a first pass


@dataclass(frozen=True)
class TypedFile:
    name: str
    source: InputFile
    format: str
    schema: pa.Schema

    @property
    def names(self) -> list[str]:
        return list(self.schema.names)


# A file, and its own name for each column of the result that it has.
Member = tuple[TextFile | TypedFile, dict[str, str]]


def read_files(
    sources: Sources,
    *,
    schema: pa.Schema | None = None,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[pa.RecordBatch]:
    """The rows of the files, in the order of `find_files`: at least one batch, and all with the same schema.

    `schema` is the table's, if it exists. A bad row raises `UnreadableFile` when the stream reaches it, so commit
    only after the last batch.
    """
    return _read(resolve(sources, storage_options), pa.schema([]) if schema is None else schema, options)


def _read(sources: Sequence[InputFile], table: pa.Schema, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    members: list[Member] = []
    columns: dict[str, None] = {}
    memory = KEPT_BYTES
    for source in sources:
        file = _open(source, table, options)
        if isinstance(file, TextFile):
            memory -= file.prepare(memory)
        own = {column: name for name, column in match_names(file.names, [*table.names, *columns]).items()}
        members.append((file, own))
        columns |= dict.fromkeys(own)
    as_text = set(match_names(options.text_columns, columns).values())
    if unknown := as_text - columns.keys():
        name = min(unknown)
        raise InvalidArgument(f"text_columns names {name!r}, which no file has. {did_you_mean(name, columns)}")
    result = pa.schema(_field(column, members, table, column in as_text, options) for column in columns)
    empty = True
    for file, own in members:
        batches = _text_batches(file, own, result) if isinstance(file, TextFile) else _typed_batches(file, own, result)
        for batch in batches:
            if batch.num_rows:
                empty = False
                yield batch
    if empty:
        result = result or table
        yield pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in result], schema=result)


def _open(source: InputFile, table: pa.Schema, options: ReadOptions) -> TextFile | TypedFile:
    format = source.detect_format(options.format)
    if format in TYPED_FORMATS:
        return TypedFile(source.name, source, format, typed_schema(source, format))
    if is_json := format in ("json", "jsonl"):
        read = partial(read_json, source, options)
    elif format == "excel":
        read = partial(read_excel, source, options, table.names)
    else:
        read = partial(read_delimited, source, format == "tsv", options, table.names)
    return TextFile(source.name, read, is_json, table, options)


def _field(column: str, members: list[Member], table: pa.Schema, as_text: bool, options: ReadOptions) -> pa.Field:
    declared = table.field(column) if table.get_field_index(column) >= 0 else None
    having = [(file, own[column]) for file, own in members if column in own]
    types = {file.schema.field(name).type: file.name for file, name in having if isinstance(file, TypedFile)}
    if texts := [(file, name) for file, name in having if isinstance(file, TextFile)]:
        seen = [(file, (name,), file.profile.children[name]) for file, name in texts if file.profile]
        given = declared.type if declared else pa.string() if as_text else None
        if given is not None or not types or any(profile.filled for _, _, profile in seen):
            types.setdefault(infer_type(seen, given, options), texts[0][0].name)
    merged = _common_type(column, types)
    if pa.types.is_null(merged):
        merged = declared.type if declared else pa.string()
    # Nulls in typed files are left to the table's own check; in text they are refused here, where the line is known.
    required = declared and not declared.nullable and all(isinstance(file, TextFile) for file, _ in members)
    return pa.field(column, merged, nullable=not required)


def _common_type(column: str, types: dict[pa.DataType, str]) -> pa.DataType:
    if len(types) == 1:
        return next(iter(types))
    plain = [t.value_type if pa.types.is_dictionary(t) else t for t in types]
    plain = [pa.timestamp(t.unit, "UTC") if getattr(t, "tz", None) else t for t in plain]
    with suppress(pa.ArrowException):
        merged = pa.unify_schemas([pa.schema([(column, t)]) for t in plain], promote_options="permissive")[0].type
        if all(str(t).count("decimal") <= str(merged).count("decimal") for t in plain):  # a double would round them
            return merged
    listed = ", but ".join(f"{found} in {name}" for found, name in list(types.items())[:3])
    raise UnreadableFile(f"The column {column!r} is {listed}. Load these files separately.")


def _text_batches(file: TextFile, own: dict[str, str], result: pa.Schema) -> Iterator[pa.RecordBatch]:
    warned = file.is_json or file.options.null_values is not None
    for chunk in file.chunks():
        if chunk.rows and not result:
            raise UnreadableFile(f"{chunk.place(0)}: the records have no keys, so there is nothing to load.")
        if unknown := chunk.columns.keys() - set(file.names) - chunk.header.unnamed:
            raise UnreadableFile(f"{file.name} gained the column {min(unknown)!r} while it was read. Load it again.")
        arrays = [convert_column(chunk, own.get(field.name, field.name), field, file) for field in result]
        batch = pa.RecordBatch.from_arrays(arrays, schema=result)
        warned = warned or _warn_of_kept_na(file.name, chunk, own, batch)
        yield batch


def _warn_of_kept_na(name: str, chunk: Chunk, own: dict[str, str], batch: pa.RecordBatch) -> bool:
    """NA in a text column may be Namibia, so it stays. Say so if the same file uses NA for a missing value."""

    def has_na(column: str) -> bool:
        cells = chunk.columns[own[column]]
        return "NA" in cells if isinstance(cells, list) else bool(pc.equal(cells, "NA").true_count)

    texts = [column for column in own if pa.types.is_string(batch[column].type)]
    missing = any(batch[column].null_count and has_na(column) for column in own if column not in texts)
    if kept := missing and [column for column in texts if has_na(column)]:
        log.warning("%s: NA stays as text in %s. Set null_values to NA if it is a missing value there too.", name, kept)
    return bool(kept)


def _typed_batches(file: TypedFile, own: dict[str, str], result: pa.Schema) -> Iterator[pa.RecordBatch]:
    for batch in typed_batches(file.source, file.format):
        arrays = []
        for field in result:
            array = batch.column(own[field.name]) if field.name in own else pa.nulls(len(batch), field.type)
            try:
                arrays.append(array if array.type == field.type else array.cast(field.type))
            except pa.ArrowException as error:
                raise UnreadableFile(
                    f"{file.name}, column {field.name!r}: not every value fits {field.type}, which the other files "
                    "need. Load these files separately."
                ) from error
        yield pa.RecordBatch.from_arrays(arrays, schema=result)
