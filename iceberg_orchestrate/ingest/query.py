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
    """The rows of a SQL query, streamed in the database's own types. Pass it to a write, or return it from a step.

    `url` is a SQLAlchemy URL, or an Airflow connection or hook. `parameters` are bound in the driver's style.

    With `cursor`, a column that only grows, each write takes just the rows that are new, and commits its position with
    them. `lookback` is how far behind the newest row a transaction may still commit. `name` keeps the position apart
    from that of another query into the same table. An edited query is refused, until `continues` has the value that
    the error gives. `chunk_rows` is how many rows an ordinary driver fetches at a time.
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
            raise InvalidArgument(f"chunk_rows={self.chunk_rows!r} lets no row through. Give 1 or more.")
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
                "A run of one partition or time window cannot follow a cursor, whose position is the whole table's.",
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
