"""What a caller can say about input files. Whatever is left unset is detected, or refused where it cannot be."""

from __future__ import annotations

import dataclasses
import datetime as dt
import re
import zoneinfo
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from ..errors import InvalidArgument, Remedy, Setting, did_you_mean, require_choice

FileFormat = Literal["csv", "tsv", "json", "jsonl", "parquet", "avro", "orc", "excel"]
FORMATS: tuple[FileFormat, ...] = get_args(FileFormat)
NUMERIC_DATE_FORMATS = ("excel", "epoch_s", "epoch_ms", "epoch_us")
_CHOICES = {"format": FORMATS, "decimal": (".", ","), "date_order": ("dmy", "mdy")}
_COUNTS = ("header_line", "footer_rows")
_LISTS = ("null_values", "text_columns")


def _option(description: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read input files. What is left unset is detected, and a file that is ambiguous is refused.

    Args:
        format: "csv", "tsv", "json", "jsonl", "parquet", "avro", "orc" or "excel".
        encoding: The text encoding, such as "utf-8" or "cp1250".
        delimiter: The character between CSV fields, or "tab".
        quote: The character around CSV fields. Empty if quotes are ordinary text.
        escape: The character before a quote inside a quoted field, if the quote is not doubled.
        header_line: The line that holds the column names, from 1. With 0 there is none.
        footer_rows: How many rows at the end are not data.
        sheet: The name of the Excel sheet.
        decimal: The decimal mark, "." or ",".
        date_order: "dmy" if 03/04/2024 is in April, "mdy" if it is in March.
        date_format: A `strptime` pattern; or for numbers, "excel", "epoch_s", "epoch_ms" or "epoch_us".
        timezone: The zone of times that have no offset, such as "Europe/Paris".
        null_values: The texts that stand for a missing value, in text columns too.
        text_columns: New columns to keep as text, whatever they look like.
        trim: Remove the spaces around text values.
        folder_columns: Make columns of folder names such as `day=2026-03-01`.

    Raises:
        InvalidArgument: An option has a value that cannot work.
    """

    format: FileFormat | None = _option(f"One of {', '.join(FORMATS)}.")  # noqa: RUF009
    encoding: str | None = _option("The text encoding, such as utf-8, cp1250 or shift_jis.")
    delimiter: str | None = _option("The character between CSV fields, or 'tab'.")
    quote: str = _option("The character around CSV fields; empty if quotes are ordinary text.", '"')
    escape: str | None = _option("The character before a quote inside a quoted field, if the quote is not doubled.")
    header_line: int | None = _option("The line that holds the column names, from 1; 0 if there is none.")
    footer_rows: int | None = _option("How many rows at the end are not data.")
    sheet: str | None = _option("The name of the Excel sheet.")
    decimal: Literal[".", ","] | None = _option("The decimal mark: '.' or ','.")
    date_order: Literal["dmy", "mdy"] | None = _option("dmy if 03/04/2024 is in April, mdy if it is in March.")
    date_format: str | None = _option(f"A strptime pattern, or one of {', '.join(NUMERIC_DATE_FORMATS)}.")
    timezone: str | None = _option("The zone of times that have no offset, such as UTC or Europe/Paris.")
    null_values: tuple[str, ...] | None = _option("What stands for a missing value, in text columns too.")
    text_columns: tuple[str, ...] = _option("New columns to keep as text, whatever they look like.", ())
    trim: bool = _option("Remove the spaces around text values.", False)
    folder_columns: bool = _option("Make columns of folder names such as day=2026-03-01.", False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            object.__setattr__(self, field.name, field.default if value is None else _normalised(field.name, value))
        marks = [self.delimiter or ",", *self.quote]
        if len(set(marks)) < len(marks) or self.escape == marks[0]:
            raise InvalidArgument(
                "The same character is given for two CSV options.",
                Remedy("The option {} must differ from {} and {}.", *map(Setting, ("delimiter", "quote", "escape"))),
            )

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any] | None) -> ReadOptions:
        """Make options from configuration.

        Args:
            values: Each option by its name, with underscores or dashes. None leaves an option unset.

        Raises:
            InvalidArgument: A name is unknown, or a value cannot work.
        """
        names = [field.name for field in dataclasses.fields(cls)]
        given = {str(key).replace("-", "_"): value for key, value in (values or {}).items()}
        for key in given:
            if key not in names:
                raise InvalidArgument(f"{key!r} is not an option for reading files. {did_you_mean(key, names)}")
        return cls(**given)


def _normalised(name: str, value: Any) -> Any:
    """The checked value. Numbers and flags may be text, as templates and command lines give them."""

    def require(holds: bool, what: str) -> None:
        if not holds:
            raise InvalidArgument(
                f"{value!r} cannot be used.", Remedy("The option {} must be {}.", Setting(name), what)
            )

    if name in _COUNTS:
        require(str(value).isdecimal(), "a whole number, 0 or more")
        return int(value)
    if name in _LISTS:
        items = [value] if isinstance(value, str) else value
        require(isinstance(items, list | tuple | set) and all(isinstance(v, str) for v in items), "a list of strings")
        return tuple(items)
    if name in ("trim", "folder_columns"):
        require(str(value).lower() in ("true", "false"), "true or false")
        return str(value).lower() == "true"
    require(isinstance(value, str), "a string")
    if name in _CHOICES:
        value = value.lower()
        require_choice(name, value, _CHOICES[name])
    elif name in ("delimiter", "quote", "escape"):
        value = "\t" if value in ("tab", "\\t") else value
        single = len(value) == 1 and value.isascii() and value not in "\r\n\0"
        require(single or (name == "quote" and not value), "one ASCII character")
    elif name == "encoding":
        try:
            "a".encode(value)
        except (LookupError, ValueError):
            require(False, "a text encoding that Python knows, such as utf-8 or cp1252")
    elif name == "date_format":
        kinds = f"a pattern with a year, such as %d/%m/%y, or one of {', '.join(NUMERIC_DATE_FORMATS)}"
        require(value in NUMERIC_DATE_FORMATS or _is_date_pattern(value), kinds)
    elif name == "timezone" and value != "UTC":
        try:
            zoneinfo.ZoneInfo(value)
        except (LookupError, ValueError, OSError):
            require_choice(name, value, sorted(zoneinfo.available_timezones()))
    return value


def _is_date_pattern(pattern: str) -> bool:
    sample = dt.datetime(2024, 3, 4, tzinfo=dt.UTC)
    try:
        return dt.datetime.strptime(sample.strftime(pattern), pattern).year == sample.year
    except (ValueError, re.error):
        return False
