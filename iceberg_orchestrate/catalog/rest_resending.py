"""When a request to a REST catalog may be sent again, and what the second answer proves about the first."""

from __future__ import annotations

import contextlib
import secrets
import time
import uuid
from dataclasses import dataclass

_REPLAYED = (400, 404, 409, 422)  # the refusals that a server stores under an Idempotency-Key


@dataclass(frozen=True)
class Resending:
    is_harmless: bool = False
    is_commit: bool = False  # the commit loop deals with a busy server, since a commit goes stale while it waits
    key: str | None = None
    key_ends_at: float = 0

    @staticmethod
    def of_change(key_lifetime: str | None, is_commit: bool) -> Resending:
        """A server heeds keys only if its configuration says for how long."""
        if not (seconds := _seconds(key_lifetime)):
            return Resending(is_commit=is_commit)
        # The key has to outlast the wait before the next try, and that try's way to the server.
        return Resending(False, is_commit, _uuid7(), time.monotonic() + max(seconds - 120, 0))

    @property
    def headers(self) -> dict[str, str]:
        return {"idempotency-key": self.key} if self.key else {}

    def is_safe_in_doubt(self) -> bool:
        return self.is_harmless or time.monotonic() < self.key_ends_at

    def ends_doubt(self, status: int) -> bool:
        """A refused commit deletes its files, so that is never believed while an earlier try may still land."""
        return 200 <= status < 300 or (self.key is not None and not self.is_commit and status in _REPLAYED)


def _seconds(duration: str | None) -> float:
    """Of an ISO 8601 duration such as PT30M; 0 for anything else."""
    if not duration:
        return 0
    import pendulum  # slow to import, and few servers need it

    with contextlib.suppress(ValueError, TypeError):
        if isinstance(parsed := pendulum.parse(duration), pendulum.Duration):
            return parsed.total_seconds()
    return 0


def _uuid7() -> str:
    """RFC 9562: 48 bits of Unix time in milliseconds, the version, 12 random bits, the variant, and 62 more."""
    milliseconds = time.time_ns() // 1_000_000
    return str(
        uuid.UUID(int=milliseconds << 80 | 7 << 76 | secrets.randbits(12) << 64 | 2 << 62 | secrets.randbits(62))
    )
