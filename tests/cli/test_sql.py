"""The command sql."""


def test_parameters_and_formats(cli, orders):
    query = "select id from shop.orders where region = $region and id > $id"
    assert cli("sql --parameter region=eu --parameter id=1 --format json", query).json == [{"id": 3}]
    assert "$id" in cli("sql --parameter region=eu", query, code=2).err


def test_types_that_no_table_has(cli):
    query = "select interval '2 days 1.5 seconds' i, [1, 2]::int[2] a, 'x'::enum('x') e, sum(1) s"
    assert cli("sql --format json", query).json == [{"i": "P0M2DT1.5S", "a": [1, 2], "e": "x", "s": "1"}]


def test_a_table_shows_the_first_rows(cli):
    shown = cli("sql", "from range(1_000_000_000_000)")
    assert len(shown.out.splitlines()) == 101 and "first 100 rows" in shown.err
