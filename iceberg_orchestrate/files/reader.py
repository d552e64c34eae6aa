"""Many files of any format as one stream of batches with one schema."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InvalidArgument, Remedy, Setting, UnreadableFile, did_you_mean
from ..kernels.arrays import cast_by_name, repeated
from ..kernels.common_types import is_untyped
from ..spec.arrow_types import arrow_children, is_text, plain_type
from .absent import absent_from_text, absent_from_typed
from .batches import FileBatches, Parts, Purpose
from .chunks import Chunk, Screen, log
from .convert import convert_column
from .delimited import read_delimited
from .excel import read_excel
from .folders import FolderValue, folder_column, folder_values, warn_of_unused_folders
from .json_records import read_json
from .layout import fold, match_names
from .options import ReadOptions
from .screen import ValueScreen
from .sources import InputFile, Sources, resolve
from .tally import BadRow, NoTally, Tally
from .text_file import TextFile, infer_type
from .typed import TYPED_FORMATS, TypedFile

KEPT_BYTES = 128 << 20  # files that fit in this much, all together, are not read again after a first pass
TOLD_ROWS = 10_000  # the most bad rows that a tally is given at once


@dataclass(frozen=True)
class _Member:
    file: TextFile | TypedFile
    own: dict[str, str]  # the file's name for each column of the result that it has
    folders: dict[str, FolderValue]  # the columns that it lacks, and its folders give


def read_files(
    sources: Sources,
    *,
    schema: pa.Schema | None = None,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    storage_options: Mapping[str, Any] | None = None,
) -> FileBatches:
    """Stream CSV, JSON, Parquet, Avro, ORC or Excel files as Arrow batches. Any write takes the result as its data.

    To load each file only once, use `NewFiles`. An upsert that is given the result, or its batches as they are, keeps
    the values that a file does not give.

    Args:
        sources: Paths, folders, globs or fsspec URLs.
        schema: The table's schema, if it exists. Other columns get their types from the files.
        options: How to read the files.
        storage_options: fsspec's options for the URLs, such as credentials.

    Returns:
        An iterator of at least one batch, all with the same schema, in the order of `find_files`.

    Raises:
        NoMatchingFiles: A source matches no file.
        UnreadableFile: The stream has reached a malformed or ambiguous row. So commit only after the last batch.

    Example:
        >>> from pathlib import Path
        >>> from iceberg_orchestrate.files import read_files
        >>> _ = Path("monday.jsonl").write_text('{"id": 3, "region": "west"}')
        >>> orders.append(read_files("*.jsonl", schema=orders.schema)).added_rows
        1
    """
    files = resolve(sources, storage_options)
    return read_tallied(files, schema, options, NoTally(), sets_aside=False, file_column=None)


def read_tallied(
    files: Sequence[InputFile],
    schema: pa.Schema | None,
    options: ReadOptions,
    tally: Tally,
    *,
    sets_aside: bool,
    file_column: str | None,
) -> FileBatches:
    """As `read_files`. With `sets_aside`, bad rows go to the tally. `file_column` gets the name of each row's file."""
    return FileBatches(partial(_read, files, schema, options, tally, sets_aside, file_column))


def _read(
    sources: Sequence[InputFile],
    schema: pa.Schema | None,
    options: ReadOptions,
    tally: Tally,
    sets_aside: bool,
    file_column: str | None,
    purpose: Purpose,
) -> Parts:
    tally.begin()
    table = _without(schema, file_column)
    new_screen = partial(ValueScreen, _screened(table, purpose), purpose.with_absent) if sets_aside else None
    if purpose.with_absent:  # the write checks required columns, once it has the values that the table keeps
        table = pa.schema(map(_optional, table))
    bound_for = table or _without(purpose.table, file_column)
    members = _members(sources, table, bound_for, options, new_screen)
    if file_column is not None:
        for source, member in zip(sources, members, strict=True):
            _require_free(file_column, source, member.file.names)
    columns = dict.fromkeys(column for member in members for column in (*member.own, *member.folders))
    as_text = set(match_names(options.text_columns, columns).values())
    if unknown := as_text - columns.keys():
        name = min(unknown)
        raise InvalidArgument(
            f"No file has the column {name!r}.",
            Remedy("Correct {}. {}", Setting("text_columns"), did_you_mean(name, columns)),
        )
    constants: dict[str, Mapping[FolderValue, pa.Array]] = {}
    for column in columns:
        if values := [member.folders[column] for member in members if column in member.folders]:
            declared = _declared(bound_for, column)
            kind = declared.type if declared else pa.string() if column in as_text else _typed_as(column, members)
            constants[column] = folder_column(column, values, kind, options)
    result = pa.schema(
        _field(column, members, table, column in as_text, constants.get(column, {}), options) for column in columns
    )
    empty = True
    for member in members:
        fixed = {column: constants[column][value] for column, value in member.folders.items()}
        read = partial(_text_batches, tally) if isinstance(member.file, TextFile) else _typed_batches
        for batch, find_absent in read(member, fixed, result):
            if batch.num_rows:
                empty = False
                tally.good(member.file.name, batch.num_rows)
                yield _with_file(batch, file_column, member.file.name), find_absent
    if empty:
        if purpose.is_write:
            stated = {*table.names, *as_text}
            result = pa.schema(
                f if f.name in stated or _typed_as(f.name, members) else f.with_type(pa.null()) for f in result
            )
        result = result or table
        batch = pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in result], schema=result)
        yield _with_file(batch, file_column, ""), dict


def _screened(table: pa.Schema, purpose: Purpose) -> pa.Schema:
    """What a row must fit. In a merge, the table may have the required fields that a struct leaves out."""
    return pa.schema(_optional(f).with_nullable(f.nullable) for f in table) if purpose.with_absent else table


def _without(schema: pa.Schema | None, column: str | None) -> pa.Schema:
    if schema is None:
        return pa.schema([])
    return schema.remove(schema.get_field_index(column)) if column in schema.names else schema


def _require_free(column: str, source: InputFile, names: Sequence[str]) -> None:
    if taken := [name for name in (*names, *folder_values(source, ())) if fold(name) == fold(column)]:
        raise InvalidArgument(
            f"{source.name} has a column or folder named {taken[0]!r}, so the file's name cannot go in {column!r}.",
            Remedy("Set {} to another name.", Setting("file_column")),
        )


def _with_file(batch: pa.RecordBatch, column: str | None, name: str) -> pa.RecordBatch:
    if column is None:
        return batch
    names = repeated(pa.array([name], pa.string()), batch.num_rows)
    return pa.RecordBatch.from_arrays([*batch.columns, names], schema=batch.schema.append(pa.field(column, names.type)))


def _members(
    sources: Sequence[InputFile],
    table: pa.Schema,
    bound_for: pa.Schema,
    options: ReadOptions,
    new_screen: Callable[[TextFile], Screen] | None,
) -> list[_Member]:
    """`table` types the files. `bound_for` is the table that they will be written to, as far as that is known."""
    opened = []
    columns: dict[str, None] = {}
    memory = KEPT_BYTES
    for source in sources:
        file = _open(source, table, bound_for, options)
        if isinstance(file, TextFile):
            file.new_screen = new_screen
            memory -= file.prepare(memory)
        own = {column: name for name, column in match_names(file.names, [*table.names, *columns]).items()}
        opened.append((source, file, own))
        columns |= dict.fromkeys(own)
    members = []
    unused: dict[str, FolderValue] = {}
    columns = dict.fromkeys([*bound_for.names, *columns])
    for source, file, own in opened:
        folders = {column: value for column, value in folder_values(source, columns).items() if column not in own}
        columns |= dict.fromkeys(folders) if options.folder_columns else {}
        unused = {column: value for column, value in folders.items() if column not in columns} | unused
        members.append(_Member(file, own, {column: value for column, value in folders.items() if column in columns}))
    warn_of_unused_folders({} if bound_for else unused)
    return members


def _open(source: InputFile, table: pa.Schema, bound_for: pa.Schema, options: ReadOptions) -> TextFile | TypedFile:
    format = source.detect_format(options.format)
    if format in TYPED_FORMATS:
        return TypedFile.of(source, format, bound_for.names)
    if format in ("json", "jsonl"):
        return TextFile(source.name, partial(read_json, source, format == "jsonl", options), True, table, options)
    if format == "excel":
        read = partial(read_excel, source, options)
    else:
        read = partial(read_delimited, source, format == "tsv", options)
    names, in_folders = table.names, folder_values(source, table.names)
    if options.header_line == 0 and in_folders.keys() & set(names):  # Spark leaves those columns out of the file
        with closing(read([], None)) as chunks:
            if len(next(chunks).columns) < len(names):
                names = [name for name in names if name not in in_folders]
    return TextFile(source.name, partial(read, names), False, table, options)


def _declared(table: pa.Schema, column: str) -> pa.Field | None:
    return table.field(column) if table.get_field_index(column) >= 0 else None


def _optional(field: pa.Field) -> pa.Field:
    kind = pa.struct(map(_optional, field.type)) if pa.types.is_struct(field.type) else field.type
    return field.with_type(kind).with_nullable(True)


def _typed_as(column: str, members: list[_Member]) -> pa.DataType | None:
    """The type that the first file to state one gives the column."""
    return next((kind for kind in _stated_types(column, members) if not is_untyped(kind)), None)


def _stated_types(column: str, members: list[_Member]) -> dict[pa.DataType, str]:
    """With a file's name for each. A file without rows has a say only if no other has the column."""
    having = [(member.file, member.own[column]) for member in members if column in member.own]
    having = [(file, name) for file, name in having if not isinstance(file, TypedFile) or file.rows != 0] or having
    return {file.schema.field(name).type: file.name for file, name in having if isinstance(file, TypedFile)}


def _field(
    column: str,
    members: list[_Member],
    table: pa.Schema,
    as_text: bool,
    constants: Mapping[FolderValue, pa.Array],
    options: ReadOptions,
) -> pa.Field:
    declared = _declared(table, column)
    types = {value.type: folder.file for folder, value in constants.items()} | _stated_types(column, members)
    if texts := [(m.file, m.own[column]) for m in members if column in m.own and isinstance(m.file, TextFile)]:
        seen = [(file, (name,), file.profile.children[name]) for file, name in texts if file.profile]
        given = declared.type if declared else pa.string() if as_text else None
        if given is not None or not types or any(profile.filled for _, _, profile in seen):
            types.setdefault(infer_type(seen, given, options), texts[0][0].name)
    merged = _without_nulls(_common_type(column, types), declared.type if declared else None)
    # Nulls in typed files are left to the table's own check; in text they are refused here, where the line is known.
    required = declared and not declared.nullable and all(isinstance(m.file, TextFile) for m in members)
    return pa.field(column, merged, nullable=not required or bool(constants))


def _without_nulls(kind: pa.DataType, declared: pa.DataType | None) -> pa.DataType:
    """What is empty throughout has the table's type, or else is text."""
    if pa.types.is_null(kind):
        return pa.string() if declared is None else declared
    if not is_untyped(kind):
        return kind
    wanted = {} if declared is None else {f.name: f.type for f in arrow_children(declared)}
    fields = [f.with_type(_without_nulls(f.type, wanted.get(f.name))) for f in arrow_children(kind)]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    return pa.map_(*fields) if pa.types.is_map(kind) else pa.list_(*fields)


def _common_type(column: str, types: dict[pa.DataType, str]) -> pa.DataType:
    if len(types) == 1:
        return next(iter(types))
    plain = [t.value_type if pa.types.is_dictionary(t) else t for t in types]
    plain = [pa.timestamp(t.unit, "UTC") if getattr(t, "tz", None) else t for t in plain]
    with suppress(pa.ArrowException):
        merged = pa.unify_schemas([pa.schema([(column, t)]) for t in plain], promote_options="permissive")[0].type
        # A double would round decimals, and text would become bytes.
        if all(_count(merged, test) >= _count(t, test) for t in plain for test in (pa.types.is_decimal, is_text)):
            return merged
    listed = ", but ".join(f"{found} in {name}" for found, name in list(types.items())[:3])
    raise UnreadableFile(f"The column {column!r} is {listed}. Load these files separately.")


def _count(kind: pa.DataType, test: Callable[[pa.DataType], bool]) -> int:
    return test(plain_type(kind)) + sum(_count(f.type, test) for f in arrow_children(kind))


def _text_batches(tally: Tally, member: _Member, fixed: Mapping[str, pa.Array], result: pa.Schema) -> Parts:
    file, own = member.file, member.own
    assert isinstance(file, TextFile)
    warned = file.is_json or file.options.null_values is not None
    for chunk in file.chunks():
        bad = sorted(chunk.bad)
        for start in range(0, len(bad), TOLD_ROWS):
            tally.bad([BadRow(file.name, *fault) for fault in bad[start : start + TOLD_ROWS]])
        if bad and not chunk.rows:
            continue
        if chunk.rows and not result:
            raise UnreadableFile(f"{chunk.place(0)}: the records have no keys, so there is nothing to load.")
        if unknown := chunk.columns.keys() - set(file.names) - chunk.header.unnamed:
            raise UnreadableFile(f"{file.name} gained the column {min(unknown)!r} while it was read. Load it again.")
        arrays = [
            _as_type(repeated(fixed[field.name], chunk.rows), field, file.name)
            if field.name in fixed
            else convert_column(chunk, own.get(field.name, field.name), field, file)
            for field in result
        ]
        batch = pa.RecordBatch.from_arrays(arrays, schema=result)
        warned = warned or _warn_of_kept_na(file.name, chunk, own, batch)
        yield batch, partial(absent_from_text, chunk, own, batch.drop_columns(list(fixed)))


def _warn_of_kept_na(name: str, chunk: Chunk, own: dict[str, str], batch: pa.RecordBatch) -> bool:
    """NA in a text column may be Namibia, so it stays. Say so if the same file uses NA for a missing value."""

    def has_na(column: str) -> bool:
        cells = chunk.columns[own[column]]
        return "NA" in cells if isinstance(cells, list) else bool(pc.equal(cells, "NA").true_count)

    texts = [column for column in own if pa.types.is_string(batch[column].type)]
    missing = any(batch[column].null_count and has_na(column) for column in own if column not in texts)
    if kept := missing and [column for column in texts if has_na(column)]:
        remedy = Remedy("Set {} to NA if it is a missing value there too.", Setting("null_values"))
        log.warning("%s: NA stays as text in %s. %s", name, kept, remedy)
    return bool(kept)


def _typed_batches(member: _Member, fixed: Mapping[str, pa.Array], result: pa.Schema) -> Parts:
    file, own = member.file, member.own
    assert isinstance(file, TypedFile)
    given = [file.schema.field(name).with_name(column) for column, name in own.items()]
    given += [result.field(column) for column in fixed]
    for batch in file.batches() if file.rows != 0 else ():
        columns = {column: batch.column(name) for column, name in own.items()}
        columns |= {column: repeated(value, len(batch)) for column, value in fixed.items()}
        arrays = [
            _as_type(columns[f.name], f, file.name) if f.name in columns else pa.nulls(len(batch), f.type)
            for f in result
        ]
        merged = pa.RecordBatch.from_arrays(arrays, schema=result)
        yield merged, partial(absent_from_typed, given, merged)


def _as_type(array: pa.Array, field: pa.Field, file: str) -> pa.Array:
    try:
        return cast_by_name(array, field.type)
    except pa.ArrowException as error:
        raise UnreadableFile(
            f"{file}, column {field.name!r}: not every value fits {field.type}, which the other files need. "
            "Load these files separately."
        ) from error
