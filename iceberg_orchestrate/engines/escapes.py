"""Text that is safe to show. It needs no Arrow, so that --help can have it."""

from __future__ import annotations

import re

# What a terminal obeys rather than shows: control characters, line separators and the overrides of text direction.
UNSAFE = "\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069"


def printable(text: str) -> str:
    """With an escape, such as \\x1b, for each unsafe character."""
    return re.sub(f"[{UNSAFE}\ud800-\udfff]", lambda match: match[0].encode("unicode_escape").decode(), text)
