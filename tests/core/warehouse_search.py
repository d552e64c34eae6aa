"""Looking for a value in every file of a warehouse, with none of the library's own readers."""

import gzip
import io
import os
from pathlib import Path
from urllib.parse import quote_plus

import fastavro
import pyarrow.parquet as pq


def decoded(data):
    """The file's bytes, and all that they decode to."""
    if data[:2] == b"\x1f\x8b":
        return decoded(gzip.decompress(data))
    parts = []
    if data[:4] == b"PAR1" == data[-4:]:
        file = pq.ParquetFile(io.BytesIO(data))
        parts = [file.read().to_pylist(), file.metadata.to_dict(), file.metadata.metadata]
    elif data[:4] == b"Obj\x01":
        reader = fastavro.reader(io.BytesIO(data))
        parts = [reader.metadata, list(reader)]
    return data + repr(parts).encode()  # JSON and Puffin's footer are plain text


def holding(root, *values):
    """The files and folders under `root` whose name or content has one of the texts, in any spelling."""
    spellings = {form.encode() for text in values for form in (text, quote_plus(text), text.encode().hex())}
    found = []
    for folder, folders, names in os.walk(root):
        for path in (Path(folder, name) for name in [*folders, *names]):
            content = path.name.encode() + (decoded(path.read_bytes()) if path.is_file() else b"")
            found += [path] if any(spelling in content for spelling in spellings) else []
    return found


def kinds(paths):
    return {
        "folder" if path.is_dir() else "list" if path.name.startswith("snap-") else path.suffix.removeprefix(".")
        for path in paths
    }


def every_byte(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file() and ".db" not in path.name}
