"""What a caller asks of a merge, by column names. It knows no table yet."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from ...errors import InvalidArgument, Remedy, Setting
from ...spec.expressions import TRUE, Expression, Junction, Not, Predicate, all_of, any_of
from ...spec.filter_parser import as_expression
from ...spec.merge_options import require_no_track, require_one_order, require_stored
from ...spec.partitioning import as_list

VALID_FROM, VALID_TO = HISTORY_COLUMNS = ("valid_from", "valid_to")
CHANGE_TYPE, CHANGE_ORDINAL, _ = CHANGE_COLUMNS = ("_change_type", "_change_ordinal", "_commit_snapshot_id")


@dataclass(frozen=True)
class Rules:
    on: tuple[str, ...] = ()  # none stands for the table's identifier columns
    order_by: tuple[str, ...] = ()
    delete_when: Expression | None = None
    exclude: tuple[str, ...] = ()
    delete_missing: Expression | None = None  # the rows of the table that the data is a whole extract of
    history: bool = False
    track: tuple[str, ...] | None = None
    update: bool = True
    insert: bool = True
    untracked: tuple[str, ...] = ()  # unless `track` names them
    owned: Expression = TRUE  # the rows that the run owns. The data has to lie within them
    match_outside: str = "allow"  # when a key matches a row that it does not own
    afresh: bool = False  # the data is everything, so no stored row stays or counts
    matches_nulls: bool = False  # a null in a key is a value, as it is to GROUP BY
    reads_changelog: bool = False
    is_whole_batch: bool = False  # of a consumer: all of its source, and not only what changed
    follows_gap: bool = False  # and the table has rows from before, of which the source may have lost some

    @staticmethod
    def of(
        on: str | Sequence[str] | None = None,
        order_by: str | Sequence[str] | None = None,
        delete_when: str | Expression | None = None,
        exclude: str | Sequence[str] | None = None,
        delete_missing: bool | str | Expression | None = False,
        history: bool = False,
        track: str | Sequence[str] | None = None,
        update: bool = True,
        insert: bool = True,
    ) -> Rules:
        """From the arguments as users spell them. Raises if they contradict each other."""
        if not isinstance(history, bool):
            raise InvalidArgument(f"history={history!r:.80} is neither True nor False. Give one of them.")
        if not update and not insert:
            raise InvalidArgument("An upsert with update=False and insert=False can do nothing. Allow one of them.")
        missing = delete_missing
        rules = Rules(
            _names("on", on),
            _names("order_by", order_by),
            None if delete_when is None else as_expression(delete_when),
            _names("exclude", exclude),
            None if missing is None or missing is False else TRUE if missing is True else as_expression(missing),
            history,
            None if track is None else _names("track", track),
            update,
            insert,
        )
        _require_consistent(rules)
        return rules

    @property
    def is_upsert(self) -> bool:
        """Whether it asks for nothing that an upsert lacks."""
        asked = self.order_by, self.exclude, self.delete_when is not None, self.delete_missing is not None
        return not any(asked)

    @property
    def reach(self) -> Expression:
        """The stored rows that are the run's. What `owned` says of an order column picks its events, and no rows."""
        return _without_tests_of(self.owned, self.order_by)

    @property
    def scope(self) -> Expression | None:
        """The rows that go if their key is not in the data. A day's extract closes the versions of earlier days too."""
        if self.delete_missing is None:
            return None
        return self.delete_missing & (self.reach if self.reaches_back else self.owned)

    @property
    def reaches_back(self) -> bool:
        """Without history the run's rows may be only that day's, so its filter has to name the order column."""
        names_order = self.delete_missing is not None and not set(self.order_by).isdisjoint(
            filter_columns(self.delete_missing)
        )
        return self.history or names_order

    def tracks(self, column: str) -> bool:
        return column not in self.untracked if self.track is None else column in self.track

    def for_data(self, columns: Collection[str], table_columns: Collection[str]) -> Rules:
        """A changelog is known by its columns. A table that has them stores it, unless they are excluded."""
        is_stored = CHANGE_TYPE in table_columns and CHANGE_TYPE not in self.exclude
        if CHANGE_TYPE not in columns or CHANGE_ORDINAL not in columns or is_stored:
            return self
        if self.history and self.delete_when is None:
            raise InvalidArgument(
                "A changelog does not say when a row was deleted, so it cannot close a version. Nothing was written.",
                Remedy(
                    "Give its rows a column with their time as {}, and mark its deletes with {}.",
                    Setting("order_by"),
                    Setting("delete_when", "_change_type = 'DELETE'"),
                ),
            )
        unstored = (name for name in CHANGE_COLUMNS if name in columns and name not in (*self.on, *self.order_by))
        return replace(self, reads_changelog=True, exclude=tuple(dict.fromkeys((*self.exclude, *unstored))))

    def with_history_columns(self, schema: pa.Schema) -> pa.Schema:
        """For a new table."""
        orders = [field for field in schema if self.history and field.name == self.order_by[0]]
        for field in (pa.field(name, order.type) for order in orders for name in HISTORY_COLUMNS):
            schema = schema if field.name in schema.names else schema.append(field)
        return schema


def filter_columns(where: Expression) -> Iterator[str]:
    if isinstance(where, Predicate):
        yield where.column
    for operand in where.operands if isinstance(where, Junction) else [where.operand] if isinstance(where, Not) else ():
        yield from filter_columns(operand)


def _without_tests_of(where: Expression, columns: Collection[str]) -> Expression:
    if not isinstance(where, Junction):
        return TRUE if isinstance(where, Predicate) and where.column in columns else where
    operands = tuple(_without_tests_of(operand, columns) for operand in where.operands)
    if operands == where.operands:
        return where
    return all_of(operands) if where.operator == "and" else TRUE if TRUE in operands else any_of(operands)


def _names(argument: str, given: Any) -> tuple[str, ...]:
    try:
        names = as_list(given)
    except TypeError:
        names = [given]
    if not all(isinstance(name, str) for name in names):
        raise InvalidArgument(f"{argument}={given!r:.80} does not name columns. Give a name, or a list of names.")
    return tuple(dict.fromkeys(names))


def _require_consistent(rules: Rules) -> None:
    if rules.history:
        require_one_order(rules.order_by)
    else:
        require_no_track(rules.track)
    require_stored((*rules.on, *rules.order_by, *(rules.track or ())), rules.exclude)
    if rules.history and (own := [name for name in (*rules.on, *rules.order_by) if name in HISTORY_COLUMNS]):
        raise InvalidArgument(
            f"A merge with history fills the column {own[0]!r} itself. Rename that column of the data."
        )
    if not (rules.update and rules.insert) and not rules.is_upsert:
        raise InvalidArgument("Only a plain upsert can leave out its updates or its inserts. Allow both.")
