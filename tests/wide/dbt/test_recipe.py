"""The recipe for dbt, typed into a shell in an empty folder."""

import os
import subprocess
from datetime import date

from tests.support import ROOT, pyiceberg_rows, rows, snapshots_of, snippets
from tests.tutorial import save_files

PAGE = "docs/recipes/dbt.md"


def test_a_retried_append_writes_once(catalog, tmp_path):
    save_files(PAGE, tmp_path)
    with (tmp_path / "profiles.yml").open("a") as profile:
        profile.write("      config_options: {autoinstall_known_extensions: false}\n")
    variables = os.environ | {"DBT_SEND_ANONYMOUS_USAGE_STATS": "false", "DO_NOT_TRACK": "1", "PYTHONPATH": str(ROOT)}
    variables |= {"DBT_VERSION_CHECK": "false", "PATH": f"{ROOT}/.engines/dbt/bin:{os.environ['PATH']}"}
    del variables["PYTEST_CURRENT_TEST"]  # with it, dbt hangs on an event that it would otherwise only warn of
    subprocess.run(["sh", "-ec", "".join(snippets(PAGE, "sh"))], cwd=tmp_path, env=variables, check=True, timeout=600)

    table = catalog.load_table("marts.revenue_log")
    assert rows(pyiceberg_rows(table)) == [(date(2026, 3, 2), "north", 30), (date(2026, 3, 2), "south", 5)]
    assert len(snapshots_of(table)) == 1
