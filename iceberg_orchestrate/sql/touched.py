"""The query that finds the parts of a result which changes may have reached. It may find more, and never fewer.

A row of the join that is in only one of the old and the new state has a changed row in it, or is a left join's row
that a changed row matches. So it is found, in its own state, by one of these queries.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping

from .shapes import Shape, Use
from .syntax import Node, tree_of

# The namespaces under which each table's states are given, as t0, t1 and so on.
OLD, NEW, CHANGED, NONE = (f"refresh {state}" for state in ("old", "new", "changed", "none"))


def probes(shape: Shape, numbers: Mapping[Use, int], appended_only: Mapping[Use, bool]) -> Iterator[Node]:
    """`appended_only` has the uses whose table has changed. Each query gives rows of `shape.rows`."""
    for use, only_gained in appended_only.items():
        has_others = any(other is not use and not other.is_beside(use) for other in appended_only)
        # Without other changes beside it, the two states differ only in the rows that are replaced here.
        needs_old = use.left_join is not None or (has_others and not only_gained)
        for state in (NEW, OLD) if needs_old else (NEW,):
            yield _probe(shape, numbers, use, state)


def _probe(shape: Shape, numbers: Mapping[Use, int], changed: Use, state: str) -> Node:
    def placed(part: Node, places: Mapping[Use, str]) -> Node:
        tables = {
            id(use.node): use.node
            | {"catalog_name": "", "schema_name": place, "table_name": f"t{numbers[use]}"}
            | {"alias": use.node["alias"] or use.node["table_name"]}
            for use, place in places.items()
        }
        return copy.deepcopy(part, dict(tables))

    places = {use: NONE if use.is_beside(changed) else state for use in shape.uses}
    if (join := changed.left_join) is None:
        return placed(shape.rows, places | {changed: CHANGED})
    rows = placed(shape.rows, places)
    matched = _matched_by(placed(join["right"], {changed: CHANGED}), join)
    both = {"class": "CONJUNCTION", "type": "CONJUNCTION_AND", "alias": "", "children": [rows["where_clause"], matched]}
    return rows | {"where_clause": both if rows["where_clause"] else matched}


def _matched_by(right: Node, join: Node) -> Node:
    """The changed rows keep their table's alias, which hides the joined one, so the join's own condition fits."""
    template = tree_of("SELECT k IN (SELECT k FROM t)" if join["using_columns"] else "SELECT EXISTS (SELECT 1 FROM t)")
    assert template
    test: Node = template["select_list"][0]
    inner = test["subquery"]["node"]
    inner |= {"from_table": right, "where_clause": join["condition"]}
    for column in (test["child"], inner["select_list"][0]) if join["using_columns"] else ():
        column["column_names"] = join["using_columns"][:1]
    return test
