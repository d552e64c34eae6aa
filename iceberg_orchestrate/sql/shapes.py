"""Which rows of a query's result a changed row of a table can reach. Whatever is not known to be safe is `Opaque`."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..scan.pushdown.duckdb_source import folded
from .statement import TableName
from .syntax import Node, aggregates, bare_name, calls, has, nodes, same_expression, tree_of

# How two partial results of each aggregate make one.
_COMBINED_BY = {"count": "sum", "count_star": "sum", "sum": "sum", "min": "min", "max": "max"}
_NUMBERED = re.compile(r"[_:]\d+$")  # as DuckDB renames the second of two
_SELECT_PARTS = {"type", "modifiers", "cte_map", "select_list", "from_table", "where_clause", "aggregate_handling"}
_SELECT_PARTS |= {"group_expressions", "group_sets", "having", "qualify"}


class Opaque(Exception):
    """The query has to be run whole. The message completes "The query ..."."""


@dataclass(frozen=True, eq=False)
class Use:
    """One place where the query reads a table."""

    node: Node
    branches: Mapping[int, str]  # for each UNION ALL above it, the side that it is on
    left_join: Node | None  # whose right side it is

    @property
    def name(self) -> TableName:
        return tuple(filter(None, (self.node[part] for part in ("catalog_name", "schema_name", "table_name"))))

    def is_beside(self, other: Use) -> bool:
        """No row of the result comes from both."""
        return any(other.branches.get(union, side) != side for union, side in self.branches.items())


@dataclass(frozen=True, eq=False)
class Shape:
    """A query whose FROM and WHERE only filter, compute and join rows, under one level of groups or windows."""

    rows: Node  # the query down to that level: each of its rows goes into the result's rows with the same `unit`
    uses: Sequence[Use]
    key: tuple[str, ...] | None  # output columns that tell the result's rows apart. A total has the key ()
    unit: tuple[str, ...]  # those of them by which the result can be computed in parts
    is_row_wise: bool  # it has no groups or windows
    combined_by: Mapping[str, str] | None  # for each other column, if the groups of two parts can be combined

    def adds_up(self, changed: Collection[Use]) -> bool:
        """Whether rows appended here only add rows to `rows`, and one run of the query on them gives those."""
        if all(one.is_beside(other) for one in self.uses for other in self.uses if one is not other):
            return True
        return len(changed) == 1 and not any(use.branches for use in self.uses) and not next(iter(changed)).left_join

    @property
    def joins(self) -> bool:
        return any(node.get("type") == "JOIN" for node in nodes(self.rows["from_table"]))


def shape_of(tree: Node, columns: Sequence[str], on: Sequence[str], source_columns: Collection[str]) -> Shape:
    """`columns` are the result's."""
    if has(tree, "COLLATE") or any(node.get("collation") for node in nodes(tree)):
        raise Opaque("has a collation")
    top = _without_ctes(copy.deepcopy(tree))
    if any(modifier["type"].startswith("LIMIT") for modifier in top["modifiers"]):
        raise Opaque("has a LIMIT")
    if has(top, "SUBQUERY"):
        raise Opaque("has a subquery in an expression")
    orders_by_total = aggregates(top["modifiers"])
    top["modifiers"] = [modifier for modifier in top["modifiers"] if modifier["type"] != "ORDER_MODIFIER"]
    if top["type"] != "SELECT_NODE":
        top = select_all_from(top)
    is_distinct = [(m["type"], m.get("distinct_on_targets")) for m in top["modifiers"]] == [("DISTINCT_MODIFIER", [])]
    if top["modifiers"] and not is_distinct:
        raise Opaque("has DISTINCT ON")
    _require_known_parts(top)
    groups, items = top["group_expressions"], top["select_list"]
    if top["group_sets"] != ([list(range(len(groups)))] if groups else []):
        raise Opaque("has grouping sets")
    uses = list(_uses(top["from_table"], {}, may_left_join=True))
    inner = (n.get("alias", "") for n in nodes(top["from_table"]))
    plain = _plain_items(items, set(map(folded, (*source_columns, *inner))))
    by_all = top["aggregate_handling"] == "FORCE_AGGREGATES"
    is_grouped = bool(groups or by_all or top["having"] or orders_by_total) or aggregates([items, top["qualify"]])
    windows = [node for node in nodes([items, top["qualify"]]) if node.get("class") == "WINDOW"]
    is_row_wise = not (is_grouped or windows or is_distinct)
    if (is_grouped or windows) and calls(items) & {"unnest", "unlist"}:
        raise Opaque("has UNNEST beside groups or windows")
    is_renamed = any(_NUMBERED.sub("", name) in set(columns) - {name} for name in columns)
    if (is_grouped or windows) and has(items, "STAR") and is_renamed:
        raise Opaque("may give two columns one name")
    named = _named(items, columns)
    key = tuple(on) or None
    grouped_by = _group_key(top, plain, named, source_columns) if is_grouped and named else None
    if key is None:
        key = grouped_by if is_grouped else tuple(columns) if is_distinct and not windows else None
    computed = {name for name, item in named.items() if not any(item is other for other in plain)}
    unit = tuple(name for name in key or () if name not in computed)
    for window in windows:
        unit = tuple(name for name in unit if _partitions_by(window, name, named, top))
    combined_by = None
    if grouped_by is not None and set(key or ()) == set(grouped_by) and not (windows or is_distinct or top["having"]):
        combined_by = _combination({name: item for name, item in named.items() if name not in grouped_by})
    cut: Node = {"modifiers": [], "group_expressions": [], "group_sets": [], "having": None, "qualify": None}
    rows = top | cut | {"select_list": plain, "aggregate_handling": "STANDARD_HANDLING"}
    return Shape(rows, uses, key, unit, is_row_wise, combined_by)


def select_all_from(query: Node) -> Node:
    outer = tree_of("SELECT * FROM (SELECT 1)")
    assert outer
    outer["from_table"]["subquery"]["node"] = query
    return outer


def _without_ctes(query: Node) -> Node:
    """Each use gets a copy, so that a table under one of them can be replaced by itself."""
    defined: dict[str, Node] = {}

    def expand(part: Node) -> None:
        for node in [n for n in nodes(part) if n.get("type") == "BASE_TABLE" and not n["schema_name"]]:
            if (cte := defined.get(folded(node["table_name"]))) is None or node["column_name_alias"]:
                raise Opaque("has a WITH that is recursive, nested or renamed")
            alias, sample = node["alias"] or node["table_name"], node["sample"]
            node.clear()
            node |= {"type": "SUBQUERY", "alias": alias, "sample": sample, "subquery": copy.deepcopy(cte["query"])}
            node["column_name_alias"] = cte["aliases"]

    ctes, query["cte_map"] = query["cte_map"]["map"], {"map": []}
    if any(node.get("cte_map", {}).get("map") for node in nodes([ctes, query])):
        raise Opaque("has a WITH that is recursive, nested or renamed")
    for entry in ctes:
        expand(entry["value"]["query"])
        defined[folded(entry["key"])] = entry["value"]
    expand(query)
    return query


def _require_known_parts(select: Node) -> None:
    if unknown := [part for part, value in select.items() if value and part not in _SELECT_PARTS]:
        raise Opaque(f"has a part that is not understood ({unknown[0]})")


def _uses(source: Node, branches: Mapping[int, str], *, may_left_join: bool = False) -> Iterator[Use]:
    kind = source["type"]
    if kind == "BASE_TABLE":
        yield Use(source, branches, None)
    elif kind == "SUBQUERY":
        yield from _uses_in(source["subquery"]["node"], branches)
    elif kind != "JOIN":
        raise Opaque("reads something other than tables")
    elif source["ref_type"] not in ("REGULAR", "CROSS") or source["join_type"] not in ("INNER", "LEFT"):
        odd = source["ref_type" if source["join_type"] in ("INNER", "LEFT") else "join_type"]
        raise Opaque(f"has a join that is neither inner nor left ({odd.lower()})")
    else:
        yield from _uses(source["left"], branches, may_left_join=may_left_join)
        right = list(_uses(source["right"], branches))
        if source["join_type"] == "LEFT" and (len(right) > 1 or not may_left_join or source["alias"]):
            raise Opaque("has a nested left join")
        yield from right if source["join_type"] == "INNER" else [Use(right[0].node, branches, source)]


def _uses_in(query: Node, branches: Mapping[int, str]) -> Iterator[Use]:
    if any(modifier["type"] != "ORDER_MODIFIER" for modifier in query["modifiers"]):
        raise Opaque("has DISTINCT or a LIMIT in a subquery")
    if query["type"] == "SELECT_NODE":
        _require_known_parts(query)
        clauses = (query[part] for part in ("group_expressions", "group_sets", "having", "qualify"))
        listed = [query["select_list"], query["modifiers"]]
        if (
            any(clauses)
            or query["aggregate_handling"] != "STANDARD_HANDLING"
            or aggregates(listed)
            or has(listed, "WINDOW")
        ):
            raise Opaque("has groups or windows in a subquery")
        yield from _uses(query["from_table"], branches)
    elif query.get("setop_type") in ("UNION", "UNION_BY_NAME") and query["setop_all"] and query.get("left"):
        for side in ("left", "right"):
            yield from _uses_in(query[side], {**branches, id(query): side})
    else:
        raise Opaque("has a set operation other than UNION ALL")


def _plain_items(items: Sequence[Node], from_columns: Collection[str]) -> list[Node]:
    """Those that one row decides. An item may use an earlier one's alias, unless a column has that name too."""
    plain: list[Node] = []
    computed: set[str | None] = set()
    for item in items:
        if aggregates(item) or has(item, "WINDOW") or not computed.isdisjoint(map(bare_name, nodes(item))):
            computed |= {folded(item["alias"])} - {"", *from_columns}
        else:
            plain.append(item)
    return plain


def _named(items: Sequence[Node], columns: Sequence[str]) -> dict[str, Node]:
    """The items by their columns. Beside a star, only those that have an alias are known."""
    if len(items) == len(columns) and not has(items, "STAR"):
        return dict(zip(columns, items, strict=True))
    return {item["alias"]: item for item in items if item["alias"] in columns}


def _group_key(
    top: Node, plain: Sequence[Node], named: Mapping[str, Node], source_columns: Collection[str]
) -> tuple[str, ...] | None:
    """None unless the result shows all that it is grouped by."""
    if len(named) != len(top["select_list"]) or has(top["select_list"], "STAR"):
        return None
    shown = [(name, item) for name, item in named.items() if any(item is other for other in plain)]
    if top["aggregate_handling"] == "FORCE_AGGREGATES":
        measures = {folded(name) for name in named.keys() - dict(shown).keys()}
        return tuple(dict(shown)) if measures.isdisjoint(map(bare_name, nodes(list(plain)))) else None
    inner = {folded(n.get("alias", "")) for n in nodes(top["from_table"])}
    inner |= {folded(name) for n in nodes(top["from_table"]) for name in n.get("column_name_alias", ())}
    taken = inner | set(map(folded, source_columns))

    def column_for(group: Node) -> str | None:
        if group["class"] == "CONSTANT" and type(place := group["value"].get("value")) is int:
            return list(named)[place - 1]
        same = (name for name, item in shown if same_expression(item, group))
        by_alias = (name for name, _ in shown if folded(name) == bare_name(group) and folded(name) not in taken)
        return next(same, None) or next(by_alias, None)

    found = list(map(column_for, top["group_expressions"]))
    return None if None in found else tuple(dict.fromkeys(filter(None, found)))


def _partitions_by(window: Node, name: str, named: Mapping[str, Node], top: Node) -> bool:
    if name in named:
        return any(same_expression(named[name], part) for part in window["partitions"])
    stars = [node for node in nodes(top["select_list"]) if node.get("class") == "STAR"]
    is_plain = not any(star["replace_list"] or star["rename_list"] or star["columns"] for star in stars)
    is_one_table = top["from_table"]["type"] != "JOIN"
    return is_plain and is_one_table and folded(name) in map(bare_name, window["partitions"])


def _combination(measures: Mapping[str, Node]) -> dict[str, str] | None:
    def combined_by(item: Node) -> str | None:
        is_plain = item["class"] == "FUNCTION" and len(item["children"]) < 2
        is_plain = is_plain and not (item["distinct"] or item["export_state"])
        return _COMBINED_BY.get(folded(item["function_name"])) if is_plain else None

    found = {name: how for name, item in measures.items() if (how := combined_by(item))}
    return found if len(found) == len(measures) else None
