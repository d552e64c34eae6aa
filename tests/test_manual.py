"""The manual's snippets run, its links lead somewhere, and its reference is whole."""

import re
from datetime import date
from pathlib import Path

import dagster as dg
import pytest

import iceberg_orchestrate
from tests.support import ROOT, pyiceberg_rows, rows, run_snippets, snippets

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs" / "reference.md").read_text()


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


def test_the_readmes_dagster_project(catalog):
    names = run_snippets("README.md", 1).values()
    (defs,) = [value for value in names if isinstance(value, dg.Definitions)]  # Dagster loads only one
    for _ in range(2):
        defs.resolve_implicit_global_asset_job_def().execute_in_process(partition_key="2026-03-02")
    assert rows(pyiceberg_rows(catalog.load_table("demo.orders"))) == [(date(2026, 3, 2), 42)]
    assert defs.resolve_job_def("iceberg_maintenance").execute_in_process().success


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_reference_has_every_name_property_and_key():
    source = "".join(path.read_text() for path in Path(iceberg_orchestrate.__file__).parent.rglob("*.py"))
    keys = set(re.findall(r'"((?:orchestrate|write|commit|history|gc)\.[a-z-]+(?:\.[a-z-]+)*)"', source)) - {
        "write.results"
    }  # a module
    assert len(keys) > 30
    missing = [key for key in keys if key not in REFERENCE and f"`.{key.rpartition('.')[2]}`" not in REFERENCE]
    assert missing + [name for name in iceberg_orchestrate.__all__ if f"`{name}`" not in REFERENCE] == []
