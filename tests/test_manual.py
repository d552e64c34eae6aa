"""The manual's snippets run, its links lead somewhere, and its reference is whole."""

import re
import shlex
import subprocess
from pathlib import Path

import dagster as dg
import pytest

import iceberg_orchestrate
from iceberg_orchestrate import errors
from tests.support import ROOT, pyiceberg_rows, rows, run_snippets, snippets

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
REFERENCE = (DOCS / "reference.md").read_text()


@pytest.mark.parametrize(
    "page",
    [
        "writing",
        "merge",
        "debezium",
        "data",
        "branches",
        "reading",
        "maintenance",
        "erasure",
        "consumers",
        "ingestion",
        "sql",
    ],
)
def test_the_snippets_and_their_assertions(page):
    assert "assert " in "".join(snippets(f"docs/{page}.md"))
    run_snippets(f"docs/{page}.md")


def test_the_snippet_on_databases():
    assert rows(pyiceberg_rows(run_snippets("docs/databases.md")["table"])) == [(1, "paid", 105), (2, "open", 100)]


def test_the_readmes_pipeline(catalog, tmp_path, monkeypatch):
    names = run_snippets("README.md", 1).values()
    (defs,) = [value for value in names if isinstance(value, dg.Definitions)]  # Dagster loads only one
    land, materialize, _ = snippets("README.md", "sh")[1].splitlines()
    monkeypatch.chdir(tmp_path)
    subprocess.run(["sh", "-ec", land], check=True)
    selection = [dg.AssetKey(name) for name in shlex.split(materialize)[-1].split(",")]
    for _ in range(2):
        defs.resolve_implicit_global_asset_job_def().execute_in_process(asset_selection=selection)
    assert rows(pyiceberg_rows(catalog.load_table("shop.orders"))) == [("north", 12), ("north", 30)]
    assert rows(pyiceberg_rows(catalog.load_table("shop.revenue"))) == [("north", 42)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_troubleshooting_has_every_error_and_no_other():
    expected = [
        name for name, value in vars(errors).items() if errors.IcebergError in getattr(value, "__mro__", ())[1:]
    ]
    assert len(expected) > 20
    assert sorted(re.findall(r"^### (.*)", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)) == sorted(expected)


def test_the_tests_that_are_cited_exist_and_need_nothing_outside_a_clone():
    cited = {path for page in PAGES for path in re.findall(r"\btests/[\w/]*(?:\.\w+)?", page.read_text())}
    assert len(cited) > 10
    assert [path for path in cited if not (ROOT / path).exists()] == []
    modules = [file for path in cited for file in (ROOT / path, *(ROOT / path).rglob("*.py")) if file.suffix == ".py"]
    assert [file for file in modules if "FOREIGN_TABLES" in file.read_text()] == []  # a plain clone lacks those


def test_the_reference_has_every_property_and_key():
    source = "".join(path.read_text() for path in Path(iceberg_orchestrate.__file__).parent.rglob("*.py"))
    keys = set(re.findall(r'"((?:orchestrate|write|commit|history|gc)\.[a-z-]+(?:\.[a-z-]+)*)"', source)) - {
        "write.results"
    }  # a module
    assert len(keys) > 30
    missing = [key for key in keys if key not in REFERENCE and f"`.{key.rpartition('.')[2]}`" not in REFERENCE]
    assert missing == []


def test_the_api_reference_has_every_name():
    """`make docs` also checks the methods, and the names of the other modules."""
    listed = re.findall(r"^\.\. auto\w+:: (\w+)", "".join(page.read_text() for page in PAGES), re.MULTILINE)
    assert set(iceberg_orchestrate.__all__) - set(listed) == {"__version__"}
