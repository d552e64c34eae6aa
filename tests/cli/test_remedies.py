"""A remedy names the command's own flags, and users' text is never reworded."""

import ast
import re

import pytest

from iceberg_orchestrate.cli.app import main
from iceberg_orchestrate.cli.failures import spelled
from iceberg_orchestrate.errors import Setting, UnreadableFile
from iceberg_orchestrate.files import read_files
from iceberg_orchestrate.wording import in_the_words_of
from tests.support import ROOT


@pytest.mark.parametrize(
    ("setting", "typed"),
    [
        (Setting("evolve_schema", True), "--evolve-schema"),
        (Setting("on", ["id", "day"]), "--on id,day"),
        (Setting("mode", "overwrite"), "--mode overwrite"),
        (Setting("job", "a b; c"), "--job 'a b; c'"),
        (Setting("header_line", 0), "--header-line 0"),
        (Setting("table.inspect.history()"), "`history`"),
        (Setting("allow_recent", True), "allow_recent=True in Python"),
        (Setting("table.changes()"), "table.changes() in Python"),
    ],
)
def test_spelling(setting, typed):
    assert spelled(setting) == typed


def test_every_call_that_a_remedy_names_is_a_command():
    sources = (path.read_text() for path in (ROOT / "iceberg_orchestrate").rglob("*.py"))
    calls = {name for text in sources for name in re.findall(r'Setting\(("[\w.]+\(\d*\)")', text)}
    assert len(calls) > 10
    for call in calls:
        typed = spelled(Setting(ast.literal_eval(call)))
        assert "in Python" not in typed
        for command, flag in re.findall(r"`(\w+) ?([\w-]*)", typed):
            assert flag in ["", *(name for parameter in main.commands[command].params for name in parameter.opts)]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("1,2\n3,4\n", ["--header-line", "--delimiter"]),
        ("a,b\n1,2\nTotal,2\n", ["--footer-rows"]),
        ('a,b\n1,"x"y\n', ["--escape", "--quote"]),
        ("a,b\n1,2\n1,2\n3\n", ["--delimiter", "--header-line", "--footer-rows"]),
        ("a,b\n1,01/02/2026\n", ["--date-order"]),
    ],
)
def test_a_files_error_keeps_its_place_and_its_remedy(cli, save, text, flags):
    path = save("set header_line {}.csv", text)
    error = cli("load db.t", path, code=4).err
    assert "/set header_line {}.csv, line " in error
    assert re.findall(r"--[a-z-]+", error.rpartition(".csv")[2]) == flags
    with pytest.raises(UnreadableFile) as caught:
        list(read_files(path))
    assert [spelled(setting) for setting in caught.value.remedy.settings] == flags


def test_any_host_can_reword_a_files_warning(save, tmp_path):
    shown = []
    with in_the_words_of(lambda setting: f"<{setting.name}>", shown.append):
        list(read_files(tmp_path / save("a.csv", "n,country\n1,NA\nNA,DE\n")))
    assert [message.rpartition("]. ")[2] for message in shown] == [
        "Set <null_values> to NA if it is a missing value there too."
    ]
