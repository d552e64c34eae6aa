"""The manual's dbt project, run by the real dbt that install.sh provides."""

import json
import os
import subprocess

import pytest
import yaml

from tests.support import ROOT, snippets

BIN = ROOT / ".engines" / "dbt" / "bin"
ORDERS = [(1, "north", 10), (2, "north", 20), (3, "south", 30)]


class Project:
    def __init__(self, folder):
        self.folder, self.log = folder, ""
        for text in snippets("docs/dbt.md", "yaml") + snippets("docs/dbt.md", "sql"):
            self.write(text.split()[1], text)  # the first line is a comment with the file's name
        profile = yaml.safe_load((folder / "profiles.yml").read_text())
        profile["shop"]["outputs"]["dev"]["config_options"] = {"autoinstall_known_extensions": False}
        self.write("profiles.yml", yaml.safe_dump(profile))

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    def replace(self, path, old, new):
        text = (self.folder / path).read_text()
        assert old in text
        self.write(path, text.replace(old, new))

    def model(self, name, sql, config="", **options):
        """A model that is written to marts.<name>."""
        meta = {"iceberg": options}
        self.write(f"models/marts/{name}.sql", f"{{{{ config(meta={meta!r}, {config}) }}}}\n{sql}")

    def call(self, program, *arguments, **variables):
        quiet = {"DBT_SEND_ANONYMOUS_USAGE_STATS": "false", "DO_NOT_TRACK": "1", "DBT_VERSION_CHECK": "false"}
        variables = {**os.environ, **quiet, "DBT_USE_COLORS": "false", "PYTHONPATH": str(ROOT), **variables}
        del variables["PYTEST_CURRENT_TEST"]  # with it, dbt hangs on an event that it would otherwise only warn of
        done = subprocess.run(
            [BIN / program, *arguments], cwd=self.folder, env=variables, capture_output=True, text=True, timeout=300
        )
        self.log = done.stdout + done.stderr
        return done.returncode

    def dbt(self, *arguments, fails=False, **variables):
        """The message of each node that failed, by name."""
        assert self.call("dbt", *arguments, "--no-version-check", **variables) == int(fails), self.log
        results = json.loads((self.folder / "target" / "run_results.json").read_text())
        self.invocation_id = results["metadata"]["invocation_id"]
        return {r["unique_id"].split(".")[2]: r["message"] for r in results["results"] if r["status"] == "error"}


@pytest.fixture
def orders(catalog):
    data = [dict(zip(("id", "region", "amount"), row, strict=True)) for row in ORDERS]
    table = catalog.create_table(
        "raw.orders",
        [{"name": "id", "type": "long"}, {"name": "region", "type": "string"}, {"name": "amount", "type": "long"}],
        ["region"],
        properties={"write.delete.mode": "merge-on-read"},
        format_version=3,
    )
    table.append(data)
    return table


@pytest.fixture
def project(tmp_path, orders):
    assert (BIN / "dbt").exists(), "Run tests/wide/dbt/install.sh first."
    return Project(tmp_path / "shop")
