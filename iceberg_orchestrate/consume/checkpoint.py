"""A user's own checkpoint, such as an API's page token or a queue's offset."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

import orjson

from ..commit.checkpoints import CHECKPOINT_PREFIX, Advance, same, state_of, stored_document, written_at
from ..commit.snapshots import require_ref_name, write_base
from ..errors import InvalidArgument
from ..spec.metadata import TableMetadata

logger = logging.getLogger("iceberg_orchestrate")

MAX_VALUE_BYTES = 16 << 10  # every later commit writes it again, with the table's metadata


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """A named JSON value that is committed together with rows. Get it from `Table.checkpoint`.

    Pass `advanced_to(value)` as `consumed=` to a write. If another writer has moved the checkpoint since it was read,
    that write raises `CommitConflict`, or is skipped if the move was the same.

    Attributes:
        name: The checkpoint's name.
    """

    name: str
    kept_in: tuple[str, str] = field(compare=False)  # the table and its branch
    advance: Advance = field(compare=False)
    _text: bytes = b"null"

    def __repr__(self) -> str:
        return f"Checkpoint({self.name!r}, {self.value!r})"

    @property
    def value(self) -> Any:
        """A copy of the value. It is None before the first commit, and in a full refresh."""
        return orjson.loads(self._text)

    def advanced_to(self, value: Any) -> Checkpoint:
        """This checkpoint with a new value, to pass as `consumed=`. Nothing is stored until that write commits.

        Args:
            value: Plain JSON of at most 16 KiB. Whoever can read the table can read it, so keep secrets out.

        Raises:
            InvalidArgument: The value is too large, or is not plain JSON, such as a datetime.
        """
        text, start = _as_json(self.name, value), self.advance.start
        if value is None and self.value is not None:
            logger.warning(
                "The checkpoint %r goes back to None, as it was before the first load, so the next run may load "
                "everything again. If the source ends without a next position, store one that you can resume from.",
                self.name,
            )
        stays = same((start or {}).get("value"), orjson.loads(text))
        end = start if stays else {"value": orjson.loads(text)}
        return replace(self, advance=replace(self.advance, end=end), _text=text)

    def acknowledge(self) -> None:
        """A checkpoint holds nothing outside its table."""


def read_checkpoint(
    table: str,
    metadata: TableMetadata | None,
    name: str,
    branch: str,
    full_refresh: bool,
    partition: str | None = None,
    kind: str | None = None,
) -> Checkpoint:
    """`metadata` is None for a table that does not exist yet. `kind` is for one that the library keeps itself."""
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InvalidArgument(f"{name!r} cannot name a checkpoint. Give printable text.")
    require_ref_name(branch)
    key = CHECKPOINT_PREFIX + (f"{kind}:" if kind else "") + quote(name, safe="")  # which leaves no colon
    label = f"checkpoint {name!r}"
    key += "" if partition is None else "/" + quote(partition, safe="")
    stored = stored_document(metadata, branch, key, lenient=full_refresh) if metadata else None
    start, restarts = state_of(stored), bool(full_refresh and metadata and write_base(metadata, branch))
    advance = Advance(key, label, start, None if restarts else start, restarts, started_at=written_at(stored))
    return Checkpoint(name, (table, branch), advance, orjson.dumps(advance.end and advance.end["value"]))


def _as_json(name: str, value: Any) -> bytes:
    """Refuses what would come back as something else, such as a datetime or NaN."""

    def is_plain(part: Any) -> bool:
        if isinstance(part, dict):
            return all(type(key) is str and is_plain(item) for key, item in part.items())
        if isinstance(part, list | tuple):
            return all(map(is_plain, part))
        return part is None or isinstance(part, str | int) or (isinstance(part, float) and part - part == 0)

    try:
        text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:
        text = b""
    if not text or not is_plain(value):
        raise InvalidArgument(
            f"The checkpoint {name!r} cannot hold {value!r:.80}. Give text, numbers of up to 64 bits, booleans, None, "
            "lists, and dicts with text keys. Write a time as text, with isoformat()."
        )
    if len(text) > MAX_VALUE_BYTES:
        raise InvalidArgument(
            f"The value for the checkpoint {name!r} takes {len(text):,} bytes, and the limit is {MAX_VALUE_BYTES:,}. "
            "Keep large state in a table of its own, and write both in one transaction."
        )
    return text
