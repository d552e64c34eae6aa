import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.cli.app import main


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("sacn", 2, "No such command"),
        ("--nope", 2, "--help"),
        ("scan", 2, "iceberg-orchestrate scan --help"),
        ("scan orders", 2, "namespace.table"),
        ("scan shop.order", 3, "`tables`"),
        ("scan shop.orders --where 'id ='", 2, "filter"),
        ("scan shop.orders --snapshot-id 1", 3, "`history`"),
        ("scan shop.orders --format xml", 2, "'csv'"),
        ("tables --catalog lake", 2, "--property"),
        ("health --html no/such/page.html", 1, "no/such/page.html"),
        ("watch shop.orders --cursor-file no/such/cursor", 1, "no/such/cursor"),
    ],
)
def test_an_error_is_one_line_with_an_exit_code(cli, orders, line, code, words):
    shown = cli(line, code=code)
    assert (shown.out, shown.err.count("\n"), shown.err[:7]) == ("", 1, "Error: ")
    assert words in shown.err


def test_the_catalog_is_chosen_before_or_after_the_subcommand(cli, save, tmp_path):
    uri, warehouse = f"sqlite:///{tmp_path}/lake.db", f"{tmp_path}/a=b"
    save("a.csv", "id\n1\n")
    cli(f"--catalog lake -p uri={uri} load db.t a.csv --property warehouse={warehouse}")
    assert load_catalog("lake", uri=uri).load_table("db.t").location.endswith("/a=b/db/t")
    assert cli(f"scan db.t --count --catalog lake -p uri={uri}").out == "1\n"
    assert cli("tables --format json").json == []


@pytest.mark.parametrize(
    "line",
    [
        "tables -p hunter22",
        "tables token=hunter22",
        "scan db.t s3.secret-access-key=hunter22",
        "tables -p token=hunter22 -p type=hunter22 --debug",
        "tables -ptoken=hunter22 --property=type=hunter22",
        "tables -p uri=nosuch://me:hunter22@/db -p type=sql --debug",
        "scan nosuch://me:hunter22@/t",
        "load db.t nosuch://a.csv?sig=hunter22 --storage-option secret=hunter22 --debug",
    ],
)
def test_no_secret_is_printed(cli, line):
    shown = cli(line, code=None)
    assert "Error: " in shown.err
    assert "hunter22" not in shown.out + shown.err


def test_a_bug_has_a_traceback_only_on_request(cli, monkeypatch):
    def fail(*_):
        raise RuntimeError("two\nlines \x1b[2J with hunter22")

    monkeypatch.setenv("PYICEBERG_CATALOG__DEFAULT__TOKEN", "hunter22")
    monkeypatch.setattr("iceberg_orchestrate.api.overview.tables_in", fail)
    assert cli("tables", code=1).err.startswith(r"Error: Unexpected RuntimeError: two lines \x1b[2J with ***.")
    debugged = cli("tables --debug", code=1).err
    assert "Traceback" in debugged
    assert "hunter22" not in debugged


def test_every_command_has_help(cli):
    assert cli("").out == cli("--help").out
    for name in main.commands:
        assert f"  {name} " in cli("--help").out
        assert f"iceberg-orchestrate {name} [OPTIONS]" in cli(f"{name} -h").out
