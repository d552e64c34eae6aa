"""Counts and ages in words. Cheap to import: the command's --help uses it."""

from __future__ import annotations

from datetime import timedelta


def counted(number: int, noun: str) -> str:
    """As in "1 file" and "1,200 files"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def age_in_words(age: timedelta) -> str:
    """Rounded down, to a unit that loses little: "1 day", "36 hours", "9 days"."""
    seconds = int(age.total_seconds())
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length or seconds == length:
            return counted(seconds // length, unit)
    return counted(seconds, "second")
