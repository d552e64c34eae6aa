"""How a retry knows of a change that makes no snapshot: by a hidden table property that its first try committed."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass

from ..commit.outcome import RECEIPT_PREFIX
from ..run import Run

# A stored format: the key ends in a digest of the write key, and the value is "milliseconds:request:generation".
# The commit loop drops only those of its receipts whose value is a number, so a busy table does not lose these.
_PREFIX = f"{RECEIPT_PREFIX}run."
_KEPT = 32


@dataclass(frozen=True)
class Receipt:
    """What a run asked for, as a digest, and in which of its generations."""

    key: str
    request: str
    generation: str

    @staticmethod
    def of(run: Run, *request: object) -> Receipt:
        """The request's parts must have a repr that is the same in every process."""
        return Receipt(_PREFIX + digest(run.write_key), digest(*request), str(run.generation))

    def has_request(self, properties: Mapping[str, str]) -> bool:
        """Whether the run has asked the same of this table before, in any generation."""
        return self._stored(properties)[:1] == [self.request]

    def has_generation(self, properties: Mapping[str, str]) -> bool:
        """Whether this is a plain retry. Its request may differ, if a template renders the time."""
        return self._stored(properties)[1:] == [self.generation]

    def added_to(self, properties: Mapping[str, str]) -> dict[str, str | None]:
        """The properties to set, with None for the oldest receipts."""
        held = sorted((key for key in properties if key.startswith(_PREFIX)), key=properties.__getitem__)
        value = f"{time.time_ns() // 1_000_000}:{self.request}:{self.generation}"
        return {**dict.fromkeys(held[: 1 - _KEPT]), self.key: value}

    def _stored(self, properties: Mapping[str, str]) -> list[str]:
        return properties.get(self.key, "").split(":", 2)[1:]


def digest(*parts: object) -> str:
    """Short, and without the values themselves, which may be secret."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
