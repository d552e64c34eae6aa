"""The bytes that a lazy input reads, beside those of a scan with the same filter and columns."""

from datetime import date
from functools import partial

import duckdb
import polars as pl
import pyarrow.compute as pc

from benchmarks.harness import duration, lineitem, print_table, scratch_catalog, timed
from iceberg_orchestrate.engines.forms import converter
from tests.pushdown.reads import with_bytes_read

GOAL = 1.2
SUMMED = "l_quantity"
FILTERS = {
    "l_shipdate = '1995-06-17'": pl.col("l_shipdate") == date(1995, 6, 17),
    "l_orderkey < 100000": pl.col("l_orderkey") < 100_000,
    "l_shipmode in ('AIR', 'RAIL')": pl.col("l_shipmode").is_in(["AIR", "RAIL"]),
    # Whole files pass this one, so a scan need not read the filter's column. An engine asks for it all the same.
    "l_shipdate >= '1998-01-01'": pl.col("l_shipdate") >= date(1998, 1, 1),
}


def _readers(catalog, table, text, expression):
    as_input = {form: partial(converter(form), table.scan()) for form in (pl.LazyFrame, duckdb.DuckDBPyRelation)}
    return [
        lambda: pc.sum(table.scan(text, [SUMMED]).to_arrow()[SUMMED]).as_py(),
        lambda: as_input[pl.LazyFrame]().filter(expression).select(pl.sum(SUMMED)).collect().item(),
        lambda: as_input[duckdb.DuckDBPyRelation]().filter(text).sum(SUMMED).fetchall()[0][0],
        lambda: catalog.sql(f"select sum({SUMMED}) from db.t where {text}").to_arrow()[0][0].as_py(),
    ]


def bytes_read():
    """Fails if the sums differ."""
    lines = []
    with scratch_catalog() as catalog:
        settings = {"write.parquet.row-group-limit": 50_000}
        table = catalog.create_table("db.t", lineitem().schema, ["year(l_shipdate)"], properties=settings)
        table.append(lineitem())
        for text, expression in FILTERS.items():
            runs = [timed(partial(with_bytes_read, read)) for read in _readers(catalog, table, text, expression)]
            sums, sizes = zip(*(result for _, result in runs), strict=True)
            assert len(set(sums)) == 1, sums
            cells = (f"{size / 10**6:.2f} MB ({size / sizes[0]:.2f}x), {duration(took)}" for took, (_, size) in runs)
            lines.append([f"`{text}`", *cells, f"{GOAL}x{'' if max(sizes) <= GOAL * sizes[0] else ', missed'}"])
    print_table(["Sum of one column", "scan", "LazyFrame", "DuckDB relation", "catalog.sql", "Goal"], lines)
