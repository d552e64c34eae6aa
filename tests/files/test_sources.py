import dataclasses
import functools
import http.server
import pathlib
import threading

import fsspec
import pytest
import upath

from iceberg_orchestrate.errors import InvalidArgument, NoMatchingFiles
from iceberg_orchestrate.files import ReadOptions, find_files

NAMES = ["a.csv", "b[1].csv", "b1.csv", "old [2]/c.csv", "old 2/d.csv", "_SUCCESS", ".a.crc", "_temporary/e.csv"]


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    root = str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"
    for name in NAMES:
        filesystem, path = fsspec.core.url_to_fs(f"{root}/{name}")
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(path, b"n\n1\n")
    yield root
    filesystem.rm(root, recursive=True)


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        ([""], ["a.csv", "b1.csv", "b[1].csv", "old 2/d.csv", "old [2]/c.csv"]),
        (["b[1].csv"], ["b[1].csv"]),
        (["b[0-9].csv"], ["b1.csv"]),
        (["old [2]/*.csv"], ["old [2]/c.csv"]),
        (["old*"], ["old 2/d.csv", "old [2]/c.csv"]),
        (["**/[c-e].csv"], ["old 2/d.csv", "old [2]/c.csv"]),
        (["_temp*/*"], ["_temporary/e.csv"]),
        (["b1.csv", "a.csv", "a*"], ["a.csv", "b1.csv"]),
    ],
)
def test_sources_name_each_file_once(files, root, sources, names):
    found = find_files([f"{root}/{source}" for source in sources])
    assert found == [f"{root}/{name}" for name in names]
    assert len(files.load(found)) == len(names)


@pytest.mark.parametrize("missing", ["nothing.csv", "*.json", "nowhere/*.csv"])
def test_every_source_must_match(root, missing):
    with pytest.raises(NoMatchingFiles, match="No file matches"):
        find_files([f"{root}/a.csv", f"{root}/{missing}"])


def test_a_relative_path_that_matches_nothing_names_the_folder_it_starts_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NoMatchingFiles) as caught:
        find_files("landing/*.csv")
    assert f"landing/*.csv in {tmp_path}." in str(caught.value)


def test_path_objects(files, root):
    assert files.load(upath.UPath(root) / "a.csv").to_pydict() == {"n": [1]}


def test_a_link_does_not_double_a_file(files):
    (files.folder / "latest.csv").symlink_to(files.save("n\n1\n"))
    assert len(files.load(files.folder)) == 1


def test_http(files):
    files.save("n\n1\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=files.folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            base = f"http://127.0.0.1:{server.server_port}"
            assert files.load(f"{base}/data.csv?signature=secret").to_pydict() == {"n": [1]}
            with pytest.raises(NoMatchingFiles) as caught:
                find_files(f"{base}/gone.csv?signature=secret")
            assert "secret" not in str(caught.value)
        finally:
            server.shutdown()


@pytest.mark.parametrize("source", ["", None, 3])
def test_what_is_not_a_path_is_refused(source):
    with pytest.raises(InvalidArgument, match="not a path"):
        find_files(source)


def test_options_from_configuration():
    given = {"header-line": "3", "delimiter": "tab", "null_values": "NA", "quote": None, "trim": "True"}
    assert ReadOptions.from_mapping(given) == ReadOptions(header_line=3, delimiter="\t", null_values=("NA",), trim=True)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"delimeter": ";"}, "Did you mean 'delimiter'"),
        ({"format": "parqet"}, "Did you mean 'parquet'"),
        ({"timezone": "Europe/Pari"}, "Did you mean 'Europe/Paris'"),
        ({"delimiter": "||"}, "one ASCII character"),
        ({"delimiter": '"'}, "must differ"),
        ({"encoding": "base64"}, "text encoding"),
        ({"header_line": -1}, "whole number"),
        ({"null_values": [0]}, "list of strings"),
        ({"date_format": "dd/MM/yyyy"}, "%d/%m/%y"),
        ({"date_format": "%Y %Q"}, "%d/%m/%y"),
    ],
)
def test_a_bad_option_is_refused(given, words):
    with pytest.raises(InvalidArgument, match=words):
        ReadOptions.from_mapping(given)


def test_the_manual_has_every_option_and_its_example_runs(files, monkeypatch):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    assert all(f"| `{field.name}` |" in page for field in dataclasses.fields(ReadOptions))
    files.save("day;price\n03/04/2024;1,5\n", "landing/a.csv")
    monkeypatch.chdir(files.folder)
    names = {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["rows"]["day"][0].as_py().month == 4
