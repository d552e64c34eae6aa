"""Random queries over three small tables, and random changes to those."""

import pyarrow as pa

SCHEMAS = {
    "s.orders": pa.schema({"id": pa.int64(), "customer": pa.int64(), "day": pa.int32(), "amount": pa.int64()}),
    "s.returns": pa.schema({"id": pa.int64(), "customer": pa.int64(), "day": pa.int32(), "amount": pa.int64()}),
    "s.customers": pa.schema({"customer": pa.int64(), "region": pa.string(), "boss": pa.int64()}),
}
# Each has the columns id, customer, day, amount and region, and says whether `id` tells its rows apart.
FROMS = {
    "table": ("(select *, day::varchar as region from s.orders) o", True),
    "union all": (
        "(select *, 'x' as region from s.orders union all select -id, customer, day, -amount, null from s.returns) o",
        True,
    ),
    "inner join": ("s.orders o join s.customers c using (customer)", True),
    "left join": ("s.orders o left join s.customers c using (customer)", True),
    "left join on": (
        "s.orders o left join (select customer as who, region from s.customers where boss is not null) c"
        " on o.customer = c.who and o.amount > 2",
        True,
    ),
    "two left joins": (
        "s.orders o left join (select customer, boss from s.customers) c using (customer)"
        " left join (select customer as chief, region from s.customers) b on b.chief = c.boss",
        True,
    ),
    "self join": (
        "s.orders o join (select day as d, customer::varchar as region from s.orders) p on p.d = o.day",
        False,
    ),
    "cte": ("joined", True),
    "right join": ("s.orders o right join s.customers c using (customer)", False),
    "full join": ("s.orders o full join s.customers c using (customer)", False),
    "anti join": ("(select *, 'x' as region from s.orders anti join s.returns using (customer)) o", True),
    "grouped subquery": (
        "(select id, customer, day, amount from s.orders) o"
        " join (select day, max(amount)::varchar as region from s.returns group by day) r using (day)",
        True,
    ),
}
WITH = "with known as (from s.customers), joined as (from s.orders join known using (customer)) "
WHERES = [*[""] * 4, "where amount > 3", "where region is null or day < 2", "where amount <> $skip"]
WHERES += ["where customer not in (select customer from s.returns where amount > 6)"]
# A template, and the key that it needs to be told.
SELECTS = {
    "projection": ("select id, amount * 2 as twice, region from {}", None),
    "keyed": ("select id, amount, region from {}", ["id"]),
    "sums": (
        "select region, day, count(*) n, sum(amount) total, min(amount) lo, max(id) hi from {} group by all",
        None,
    ),
    "sums by an expression": (
        "select day % 2 as odd, count(amount) filter (amount > 4) as n from {} group by odd order by n",
        None,
    ),
    "total": ("select count(*) as n, sum(amount) as total, max(region) as last from {}", None),
    "any group by": ("select region, count(distinct customer) n, median(amount) m from {} group by 1", None),
    "having": (
        "select customer, sum(amount) total, total * 2 as twice from {} group by customer having total > 6",
        None,
    ),
    "hidden group": ("select day % 2 as day, count(*) as n from {} group by day", None),
    "rollup": ("select region, day, count(*) as n from {} group by rollup (region, day)", None),
    "distinct": ("select distinct region, day from {}", None),
    "window": ("select day, id, sum(amount) over (partition by day order by id) as so_far from {}", ["day", "id"]),
    "window across keys": ("select id, rank() over (partition by day order by amount) as place from {}", ["id"]),
    "latest": (
        "select customer, id from {} qualify row_number() over (partition by customer order by id desc) = 1",
        ["customer"],
    ),
    "limit": ("select id, amount from {} order by id desc, amount limit 3", None),
}


def query_of(source, select, where=""):
    """The text, and its key."""
    (tables, has_ids), (template, on) = FROMS[source], SELECTS[select]
    if select == "window" and not has_ids:  # its running sum would depend on the order of ties
        template = template.replace(" order by id", "")
    return (WITH if source == "cte" else "") + template.format(f"{tables} {where}"), on if has_ids else None


def new_rows(chance, name, serial, taken):
    def maybe(value):
        return None if chance.random() < 0.15 else value

    if name == "s.customers":
        free = sorted(set(range(6)) - set(taken))
        ids = chance.sample(free, min(len(free), chance.randint(1, 3)))
        return [{"customer": n, "region": maybe(chance.choice("nse")), "boss": maybe(chance.randrange(6))} for n in ids]
    return [
        {"id": next(serial), "customer": maybe(chance.randrange(6)), "day": maybe(chance.randrange(4))}
        | {"amount": maybe(chance.randrange(10))}
        for _ in range(chance.randint(1, 5))
    ]
