import pyarrow as pa
import pytest

from iceberg_orchestrate.errors import UnreadableFile
from iceberg_orchestrate.files import ReadOptions, delimited, encodings, excel, json_records, read_files, reader


class Files:
    """Saves content and reads it back."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, content, name="data.csv"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def load(self, sources, schema=None, **options):
        schema = None if schema is None else pa.schema(schema)
        table = pa.Table.from_batches(read_files(sources, schema=schema, options=ReadOptions(**options)))
        table.validate(full=True)
        return table

    def read(self, content, schema=None, name="data.csv", **options):
        return self.load(self.save(content, name), schema, **options)

    def refusal(self, content, schema=None, name="data.csv", **options):
        with pytest.raises(UnreadableFile) as caught:
            self.read(content, schema, name, **options)
        message = str(caught.value)
        assert name in message
        assert "\n" not in message
        return message


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    """A few hundred rows then take every path that a large file takes."""
    monkeypatch.setattr(encodings, "BLOCK_BYTES", 251)
    monkeypatch.setattr(delimited, "HEAD_BYTES", 200)
    monkeypatch.setattr(delimited, "SAMPLE_ROWS", 10)
    monkeypatch.setattr(delimited, "TAIL_BYTES", 40)
    monkeypatch.setattr(json_records, "SAMPLE_BYTES", 20)
    monkeypatch.setattr(excel, "CHUNK_ROWS", 7)
    monkeypatch.setattr(reader, "KEPT_BYTES", 0)
