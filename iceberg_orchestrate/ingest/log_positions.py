"""Where a Debezium event stands in its database's log, as text of a fixed width that sorts in commit order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import orjson

from ..errors import InvalidRows, UnsupportedFeature

Source = Mapping[str, Any]


def position_of(source: Source, is_read: bool) -> str:
    """A snapshot's read sorts before every change that is streamed after it."""
    connector = source.get("connector")
    if connector not in _POSITIONS:
        raise UnsupportedFeature(
            f"is from the connector {connector!r:.40}, whose order is not known. Only {', '.join(_POSITIONS)} are; "
            "for another, give the merge your own rows and order."
        )
    try:
        return _POSITIONS[connector](source, is_read)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidRows(
            f"has no position in the log ({error!r:.100}). Keep the event's 'source' as the connector wrote it."
        ) from None


def _postgresql(source: Source, is_read: bool) -> str:
    """A change's own LSN does not order a key's changes.

    An insert is logged before it waits for the transaction that holds its key, which may then still delete that key;
    and a transaction that was open during the snapshot has changes from before it. So the end of the previous commit
    comes first. It is null until the connector has seen a commit, and then the change's own LSN has to do.
    """
    committed, own = orjson.loads(source["sequence"]) if source.get("sequence") else (None, source["lsn"])
    committed, own = int(committed or 0), 0 if is_read else int(own)
    return f"{max(committed, own):016X}-{own:016X}"


def _binlog(source: Source, is_read: bool) -> str:
    file_number = int(source["file"].rpartition(".")[2])
    return f"{file_number:08X}-{source['pos']:016X}-{0 if is_read else source['row'] + 1:08X}"


def _sqlserver(source: Source, is_read: bool) -> str:
    commit, change = source["commit_lsn"], "0" if is_read else source["change_lsn"]
    numbers = (int(lsn.replace(":", ""), 16) for lsn in (commit, change))
    return "{:020X}-{:020X}-{:08X}".format(*numbers, 0 if is_read else source["event_serial_no"])


_POSITIONS: dict[Any, Callable[[Source, bool], str]] = {
    "postgresql": _postgresql,
    "mysql": _binlog,
    "mariadb": _binlog,
    "sqlserver": _sqlserver,
}
