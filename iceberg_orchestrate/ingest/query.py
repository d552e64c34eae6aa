"""A database query as the data of a write."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from decimal import Decimal
from typing import Any

from ..errors import InvalidArgument, Remedy, Setting
from .databases.connecting import Server, is_airflows, parse_url, server_of
from .databases.database import Request
from .databases.fingerprints import plain
from .databases.readings import AllRows, Following, NewRows
from .feeds import Destination, Feed, Reading, Taken

_DEFAULT_NAME = "query"
_WORDS = re.compile(r"""'[^']*'|"[^"]*"|[^\s'"]+|\S""")  # their digest is stored


@dataclass(frozen=True)
class Query(Feed):
    """A database query as the data of a write. Pass it to a write, or return it from an asset or a task.

    Its rows are streamed in the database's own types. If the database fails, the write raises `QueryFailed`.

    Args:
        url: A SQLAlchemy URL, or an Airflow connection or hook. Its password is never stored or shown.
        sql: One query.
        cursor: A column of the result that only grows, such as an id or `updated_at`. Each write then takes only the
            new rows, and commits its position with them. Deletes in the database are not seen.
        lookback: How far behind the newest row a transaction may still commit, as a timedelta or a number. Set it if
            several connections write to the source, or late rows are missed.
        parameters: The query's values, in the driver's style.
        name: The name of the stored position. Give one to each further query into the same table.
        continues: Lets an edited query keep its position. The error that refuses the edit gives the value.
        chunk_rows: How many rows the driver fetches at a time.

    Raises:
        InvalidArgument: An argument cannot work, such as `lookback` without `cursor`.

    Example:
        >>> import sqlite3
        >>> from iceberg_orchestrate import Query
        >>> shop = sqlite3.connect("shop.db")
        >>> _ = shop.executescript("create table orders (id integer); insert into orders values (3);")
        >>> shop.close()
        >>> new_orders = Query("sqlite:///shop.db", "select * from orders", cursor="id")
        >>> [orders.merge(new_orders, on=["id"]).added_rows for run in range(2)]
        [1, 0]
    """

    url: Any = field(repr=False)
    sql: str
    _: KW_ONLY
    cursor: str | None = None
    lookback: timedelta | int | float | Decimal | None = None
    parameters: Mapping[str, Any] | Sequence[Any] | None = field(default=None, repr=False)
    name: str | None = None
    continues: str | None = None
    chunk_rows: int = 50_000

    def __post_init__(self) -> None:
        if not is_airflows(self.url):
            parse_url(self.url)
        if not isinstance(self.sql, str) or not self.sql.strip():
            raise InvalidArgument("The query has no SQL. Give it as text, such as 'select * from orders'.")
        if isinstance(self.parameters, str | bytes) or not isinstance(self.parameters, Mapping | Sequence | None):
            raise InvalidArgument("The query's parameters are one value. Give a dict or a list of values.")
        if not isinstance(self.chunk_rows, int) or self.chunk_rows < 1:
            raise InvalidArgument(f"chunk_rows={self.chunk_rows!r} is not a positive whole number. Give 1 or more.")
        if self.cursor is not None and not (isinstance(self.cursor, str) and self.cursor):
            raise InvalidArgument(f"cursor={self.cursor!r} is not the name of a column. Give one.")
        for name in ("lookback", "name", "continues"):
            if self.cursor is None and getattr(self, name) is not None:
                raise InvalidArgument(
                    "A query without a cursor keeps no position, and loads all its rows each time.",
                    Remedy("Give {}, or leave out {}.", Setting("cursor"), Setting(name)),
                )
        if self.lookback is not None and not _is_span(self.lookback):
            raise InvalidArgument(f"lookback={self.lookback!r} is not a timedelta or a number of 0 or more. Give one.")

    @property
    def _keeps_position(self) -> bool:
        return self.cursor is not None

    def _open(self, into: Destination) -> Reading:
        request = Request(self.sql, self.parameters, self.chunk_rows, into.schema, into.timezone)
        if self.cursor is None:
            return AllRows(server_of(self.url), request)
        if into.taken is Taken.EXTRACT:
            raise InvalidArgument(
                "A query with a cursor gives only the new rows, so all others would be deleted as missing.",
                Remedy("Leave out {} or {}.", Setting("cursor"), Setting("delete_missing")),
            )
        if into.is_partitioned:
            raise InvalidArgument(
                "A run of one partition or time window cannot use a cursor, since the whole table shares one cursor "
                "position.",
                Remedy("Leave out {}, and limit the query to the run's rows.", Setting("cursor")),
            )
        server, name = server_of(self.url), _DEFAULT_NAME if self.name is None else self.name
        how = Following(name, self.cursor, self.lookback, self._digest(server), self.continues)
        return NewRows(server, request, how, into)

    def _digest(self, server: Server) -> str:
        """Indentation and line breaks do not count."""
        parameters = dict(self.parameters) if isinstance(self.parameters, Mapping) else list(self.parameters or ())
        described = (server.place, _WORDS.findall(self.sql), plain(parameters), self.cursor)
        return hashlib.sha256(ascii(described).encode()).hexdigest()[:12]


def _is_span(lookback: object) -> bool:
    if isinstance(lookback, timedelta):
        return lookback >= timedelta(0)
    is_number = isinstance(lookback, int | float | Decimal) and not isinstance(lookback, bool)
    return is_number and 0 <= float(lookback) < math.inf  # type: ignore[arg-type]
