import datetime as dt
from html.parser import HTMLParser
from pathlib import Path

import pytest

from iceberg_orchestrate import AuditFailed, Run

HOSTILE = "\"'><script>alert(1)</script><img src=x>&amp;"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_has_the_figures_keeps_names_as_text_and_fetches_nothing(cli, orders, catalog):
    target = catalog.create_table(f"shop.{HOSTILE}", orders.schema)
    catalog.create_table("shop.empty", orders.schema)
    run = Run(f"run {HOSTILE}\u202e", job=f"job {HOSTILE}")
    target.append([{"id": 1}], run=run, consumed=orders.consumer(f"consumer {HOSTILE}", into=target).poll())
    orders.overwrite([{"id": 4}, {"id": 5}], run=Run("r4"))
    cli("health shop --html page.html --older-than 0")
    source = Path("page.html").read_text(encoding="utf-8")
    page = Page(source)

    assert {f"shop.{HOSTILE}", f"run {HOSTILE}\\u202e", f"job {HOSTILE}", f"consumer {HOSTILE}"} <= set(page.texts)
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert "url(" not in source

    dots = [value for name, value in page.attributes if name == "title"]
    assert [dot.split(" · ")[0] for dot in dots] == [
        "run r1",
        "run r2",
        "run r3",
        "run r4",
        f"run run {HOSTILE}\\u202e",
    ]
    assert f"+2 -3 rows · snapshot {orders.snapshot().id}" in dots[3]
    freed = orders.expire_snapshots(dt.timedelta(), dry_run=True)
    assert {"1 of 3", "2 of 4 snapshots"} <= set(page.texts)
    assert any(text.endswith(f" in {freed.deleted_files} files") for text in page.texts)
    assert any(text.endswith(" s behind") for text in page.texts)
    summary = source.split("<section")[1]
    assert "Consumer consumer " in summary and " s behind" in summary
    assert "iceberg-orchestrate maintain shop.orders --older-than 0" in "".join(page.texts)


def test_the_page_marks_what_is_not_on_main_and_names_left_over_branches(cli, orders):
    orders.append([{"id": 4}], branch=HOSTILE)
    with pytest.raises(AuditFailed) as failure:
        orders.append([{"id": 5}], audit=lambda staged: False)
    branch = failure.value.branch
    assert f"there is a branch {branch!r}" in cli("health shop --html page.html --check").out
    page = Page(Path("page.html").read_text(encoding="utf-8"))

    marks = [f"not on main: {branch}", f"not on main: {HOSTILE}"]
    assert [text for text in page.texts if text.startswith("not on main:")] == marks
    dots = [value.split(" · ")[5:] for name, value in page.attributes if name == "title"]
    assert dots == [[], [], [], marks[1:], marks[:1]]
    assert [text for text in page.texts if text in ("Kept", "Left over")] == ["Kept", "Left over"]
    assert f"iceberg-orchestrate drop shop.orders --branch {branch}" in "".join(page.texts)
    assert {"Healthy", "There is nothing to expire or compact."} <= set(page.texts)
