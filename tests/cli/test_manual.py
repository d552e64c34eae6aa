"""docs/cli.md is a session that works, and says what the command has."""

import re
from pathlib import Path

from iceberg_orchestrate.cli.app import main
from iceberg_orchestrate.cli.failures import Exit

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")


def words(text):
    """Without what differs from run to run: snapshot ids, times and sizes."""
    return re.sub(r"\d{12,}|[\d-]+ [\d:]+Z|[\d.]+ (Ki)?B\b", "…", text).split()


def test_each_command_prints_what_the_manual_shows(cli, save):
    session = "".join(re.findall(r"```console\n(.*?)```", MANUAL, re.DOTALL))
    steps = re.findall(r"^\$ (\S+) (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE)
    assert len(steps) == MANUAL.count("\n$ ") > 0
    for program, arguments, shown in steps:
        if program == "cat":
            save(arguments, shown)
        else:
            assert (program, words(cli(arguments).out)) == ("iceberg-orchestrate", words(shown))


def test_commands_flags_and_exit_codes():
    assert re.findall(r"^\| `(\w+) [A-Z\[]", MANUAL, re.MULTILINE) == list(main.commands)
    flags = {flag for command in main.commands.values() for parameter in command.params for flag in parameter.opts}
    assert set(re.findall(r"(?<![-|])--[a-z][a-z-]*", MANUAL)) - flags == {"--help"}
    assert list(map(int, re.findall(r"^\| (\d+) \|", MANUAL, re.MULTILINE))) == [0, *Exit]
