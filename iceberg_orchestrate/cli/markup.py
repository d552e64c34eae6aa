"""HTML in which whatever is not a tag is text: a plain string is escaped wherever it is put."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import TypeAlias

from .terminal import printable


class Html(str):
    """Markup that is already safe."""


Child: TypeAlias = "str | Iterable[Child] | None"


def tag(selector: str, *children: Child, **attributes: str) -> Html:
    """`selector` is a name and its classes, as in "td.number"."""
    name, *classes = selector.split(".")
    attributes = ({"class": " ".join(classes)} if classes else {}) | attributes
    written = "".join(f' {key}="{_escaped(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{written}>{_content(children)}</{name}>")


def _content(child: Child) -> str:
    if isinstance(child, str):
        return child if isinstance(child, Html) else _escaped(child)
    return "".join(map(_content, child or ()))


def _escaped(text: str) -> str:
    return html.escape(printable(text))
