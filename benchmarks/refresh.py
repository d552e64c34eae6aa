"""A refresh after one new day, against a full run; and the same on a tenth of the history."""

import statistics
from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from benchmarks.harness import duration, print_table, scratch_catalog, timed

ROWS_PER_DAY, DAYS, CUSTOMERS = 100_000, 300, 50_000
QUERIES = {
    "A daily rollup": (
        "select day, product, count(*) as orders, sum(amount) as total, max(amount) as largest "
        "from shop.orders group by day, product",
        None,
    ),
    "A keyed join": (
        "select o.id, o.day, o.amount, c.region from shop.orders o join shop.customers c using (customer)",
        "id",
    ),
}


def orders_of(day):
    chance = np.random.default_rng(day)
    return pa.table(
        {
            "id": np.arange(day * ROWS_PER_DAY, (day + 1) * ROWS_PER_DAY),
            "day": pa.repeat(date(2026, 1, 1) + timedelta(day), ROWS_PER_DAY),
            "customer": chance.integers(CUSTOMERS, size=ROWS_PER_DAY),
            "product": chance.integers(100, size=ROWS_PER_DAY),
            "amount": chance.integers(10_000, size=ROWS_PER_DAY),
        }
    )


def measure(days, repeats):
    """For each query, the median seconds of a refresh and of a full run."""
    with scratch_catalog() as catalog:
        customers = pa.table(
            {"customer": np.arange(CUSTOMERS), "region": [f"region {n % 20}" for n in range(CUSTOMERS)]}
        )
        catalog.create_table("shop.customers", customers.schema).append(customers)
        orders = catalog.create_table("shop.orders", orders_of(0).schema, ["day"])
        orders.append(map(orders_of, range(days)))
        seconds = {name: ([], []) for name in QUERIES}

        def refresh(number, table, **options):
            text, on = list(QUERIES.values())[number]
            return timed(lambda: catalog.refresh(f"{table}.t{number}", text, on=on, **options))

        for number in range(len(QUERIES)):
            refresh(number, "kept")
        for day in range(days, days + repeats):
            orders.append(orders_of(day))
            for number, (parts, wholes) in enumerate(seconds.values()):
                elapsed, result = refresh(number, "kept")
                assert result.strategy == "incremental", result
                parts.append(elapsed)
                wholes.append(refresh(number, "anew", full_refresh=True)[0])
        for number in range(len(QUERIES)):
            sums = (f"select count(*) as n, sum(hash(t)) as sum from {side}.t{number} t" for side in ("kept", "anew"))
            kept, anew = (catalog.sql(text).to_arrow() for text in sums)
            assert kept == anew
    return {name: tuple(map(statistics.median, times)) for name, times in seconds.items()}


def one_more_day(repeats):
    short, long = measure(DAYS // 10, repeats), measure(DAYS, repeats)
    lines = [
        [
            name,
            duration(part),
            duration(whole),
            f"**{whole / part:.1f}x**",
            duration(short[name][0]),
            f"{part / short[name][0]:.1f}x",
        ]
        for name, (part, whole) in long.items()
    ]
    print_table(["On 30M rows", "Refresh", "Full run", "Ratio", "Refresh on 3M rows", "Cost of 10x the history"], lines)
