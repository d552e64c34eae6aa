"""The mistakes in a merge's options that their names alone show. Parsing a DAG checks them too, so no Arrow here."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..errors import InvalidArgument, Remedy, Setting


def require_one_order(order_by: Iterable[str]) -> None:
    """For a merge with history."""
    if len(set(order_by)) != 1:
        raise InvalidArgument(
            "A merge with history takes its valid_from and valid_to from one column of the data.",
            Remedy("Name exactly one, as with {}.", Setting("order_by", "updated_at")),
        )


def require_no_track(track: object) -> None:
    """For a merge without history."""
    if track is not None:
        raise InvalidArgument(
            "Tracked columns only apply to a merge with history.",
            Remedy("Use {}, or drop {}.", Setting("history", True), Setting("track")),
        )


def require_stored(compared: Iterable[str], exclude: Collection[str]) -> None:
    if both := [name for name in compared if name in exclude]:
        raise InvalidArgument(
            f"{both[0]!r} has to be stored, since later merges compare their rows with it.",
            Remedy("Leave it out of {}.", Setting("exclude")),
        )
