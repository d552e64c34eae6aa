"""Columns whose values are in the names of a file's folders: `day=2026-03-01/part-0.parquet`."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa

from ..errors import Remedy, Setting, UnreadableFile
from ..spec.arrow_types import is_bytes
from .chunks import Chunk, Screen, log
from .convert import convert_column
from .layout import match_names
from .options import ReadOptions
from .sources import InputFile
from .text_file import TextFile, infer_type

_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class FolderValue:
    file: str
    text: str  # as in the path, escaped


def folder_values(file: InputFile, known: Iterable[str]) -> dict[str, FolderValue]:
    """By column. Every folder on the path counts, and of two with one key, the inner."""
    outermost_first = reversed(file.name.split("::"))  # an archive comes after the path inside it
    folders = [folder.partition("=") for path in outermost_first for folder in path.split("/")[:-1]]
    texts = {unquote(key): text for key, equals, text in folders if key and equals}
    return {column: FolderValue(file.name, texts[key]) for key, column in match_names(texts, known).items()}


def folder_column(
    name: str, values: Sequence[FolderValue], declared: pa.DataType | None, options: ReadOptions
) -> Mapping[FolderValue, pa.Array]:
    """Each value as an array of one. They are read as a column of a CSV file is, and so are typed together."""

    def place(index: int) -> str:
        return f"{values[index].file}, in the name of a folder"

    if declared is not None and is_bytes(declared):
        raise UnreadableFile(
            f"{place(0)}, column {name!r}: a binary column cannot come from a folder's name, since writers differ in "
            "how they spell bytes. Put the column in the file."
        )
    texts = []
    for index, value in enumerate(values):
        try:
            text = unquote(value.text, errors="strict").encode().decode()
        except UnicodeError:
            raise UnreadableFile(f"{place(index)}, column {name!r}: the value is not UTF-8. Rename it.") from None
        texts.append(None if text in (_NULL, *(options.null_values or ())) else text)
    chunk = Chunk({name: pa.array(texts, pa.string())}, len(texts), place, 0)

    def read(_: Screen | None) -> Generator[Chunk]:
        yield chunk

    # A program named the folders, so how the files spell numbers says nothing about them.
    spelling = ReadOptions(
        decimal=".", date_order=options.date_order, date_format=options.date_format, timezone=options.timezone
    )
    file = TextFile(name, read, False, pa.schema([] if declared is None else [(name, declared)]), spelling)
    file.survey()
    assert file.profile
    kind = infer_type([(file, (name,), file.profile.children[name])], declared, spelling)
    column = convert_column(chunk, name, pa.field(name, kind), file)
    return {value: column.slice(index, 1) for index, value in enumerate(values)}


def warn_of_unused_folders(unused: Mapping[str, FolderValue]) -> None:
    if unused:
        log.warning(
            "%s: the names of its folders hold %s, which will not be loaded. %s",
            next(iter(unused.values())).file,
            ", ".join(map(repr, unused)),
            Remedy("Set {} to make them columns.", Setting("folder_columns")),
        )
