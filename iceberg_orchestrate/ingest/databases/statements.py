"""A user's SQL inside ours. It is only ever cut at its end, and every value is bound."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Parameters = Mapping[str, Any] | Sequence[Any] | None

_COMMENTS = r"--[^\n]*|/\*.*?\*/"
_QUOTED = r"""'[^']*'|"[^"]*\""""


def tokens(quoted: str = _QUOTED, comments: str = _COMMENTS) -> re.Pattern[str]:
    return re.compile(rf"(?P<idle>{comments}|[\s;]+)|{quoted}|(?P<parameter>\?\d*|[:@$]\w+)|[\w$]+|.", re.DOTALL)


STANDARD = tokens()
POSTGRESQL = tokens(rf"[eE]'(?:[^'\\]|\\.|'')*'|(?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag)|{_QUOTED}")
MYSQL = tokens(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`""", r"(?:--(?=\s|$)|#)[^\n]*|/\*(?!M?!).*?\*/")
SQLITE = tokens(rf"{_QUOTED}|`[^`]*`|\[[^\]]*\]")


def without_ending(sql: str, lexer: re.Pattern[str]) -> str:
    """Without a last semicolon and the comments after it, which a subquery may not have."""
    found = list(lexer.finditer(sql))
    end = max((token.end() for token in found if not token["idle"]), default=0)
    # Comments that come before it stay, since a driver also finds placeholders in them.
    return sql[
        : next((t.start() for t in found if t.start() >= end and not t[0].strip("; \t\r\n") and ";" in t[0]), None)
    ]


def without_parameters(sql: str) -> str:
    """For SQLite, whose views may have none."""
    return SQLITE.sub(lambda token: "NULL" if token["parameter"] else token[0], sql)


@dataclass(frozen=True)
class Bound:
    """A value of ours in a statement."""

    value: Any


@dataclass(frozen=True)
class Given:
    """The user's SQL in a statement."""

    sql: str
    parameters: Parameters


Part = str | Bound | Given


def rendered(parts: Sequence[Part], style: str, doubles_percent: bool) -> tuple[str, Parameters]:
    """The text and its parameters, for a driver with this `paramstyle`. The user's parameters keep their form."""
    given = next((part.parameters for part in parts if isinstance(part, Given)), None) or None
    is_bound = given is not None or any(isinstance(part, Bound) for part in parts)
    by_name = isinstance(given, Mapping) if given else style in ("named", "pyformat")
    named = dict(given) if isinstance(given, Mapping) else {}
    listed: list[Any] = []
    text = ""
    for part in parts:
        if isinstance(part, Bound):
            name = f"orchestrate_{len(listed)}"
            named[name] = part.value
            listed.append(part.value)
            text += _placeholder(style, name if by_name else None, len(listed))
        elif isinstance(part, Given) and given:
            text += part.sql
            listed += [] if by_name else list(given)
        else:
            plain = part if isinstance(part, str) else part.sql
            text += plain.replace("%", "%%") if is_bound and doubles_percent else plain
    return text, (named if by_name else tuple(listed)) if is_bound else None


def _placeholder(style: str, name: str | None, number: int) -> str:
    if style in ("format", "pyformat"):
        return f"%({name})s" if name else "%s"
    return f":{name}" if name else "?" if style == "qmark" else f":{number}"
