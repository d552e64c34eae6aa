"""What the commands share: the choice of a catalog and a table, and the types of their flags."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ..errors import InvalidArgument
from ..storage.redaction import redact

if TYPE_CHECKING:
    from ..api.catalog import Catalog
    from ..api.table import Table

F = TypeVar("F", bound=Callable[..., Any])

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass
class Session:
    """One call of the command. The catalog's flags may come before the subcommand, or after it."""

    arguments: tuple[str, ...]
    catalog_name: str | None = None
    properties: dict[str, str] = field(default_factory=dict)
    debug: bool = False

    @cached_property
    def catalog(self) -> Catalog:
        from ..api.catalog import Catalog
        from ..catalog.configuration import open_backend

        return Catalog(open_backend(self.catalog_name, self.properties))

    def table(self, name: str) -> Table:
        """For reading: a name in the catalog, a metadata file or a table's folder."""
        from ..api.catalog import open_table
        from ..api.settings import properties_of

        if is_location(name):  # a catalog that was named lends its storage properties
            return open_table(name, **(properties_of(self.catalog) if self.catalog_name else self.properties))
        return self.catalog.load_table(name)

    def tables(self, name: str | None) -> list[Table]:
        from ..api.overview import tables_in

        return [self.table(name)] if name and is_location(name) else tables_in(self.catalog, name)

    def writable(self, name: str) -> Table:
        return self.catalog.load_table(catalog_name(name))

    def without_secrets(self, text: str) -> str:
        """Every KEY=VALUE that was typed counts, since a mistyped command is quoted in its error."""
        for argument in self.arguments:
            key, _, value = re.sub(r"^(--[\w-]+=(?=.*=)|-p)", "", argument).partition("=")
            text = redact(text, {key: value}) if re.fullmatch(r"[\w.-]+", key) else text
        if "catalog" not in self.__dict__:  # not opened, so a usage error need not import the core
            return redact(text, {})
        from ..api.settings import properties_of

        return redact(text, properties_of(self.catalog))


def is_location(name: str) -> bool:
    """A table's name may hold a slash, so that alone does not make a path."""
    if name.startswith(("/", "./", "../", "~/", "file:")) or name.endswith((".metadata.json", ".metadata.json.gz")):
        return True
    if re.match(r"\w+://", name) or name == ".":
        return True
    is_dotted_name = "." in name and os.sep not in name
    return bool(name) and not is_dotted_name and (os.path.isdir(f"{name}/metadata") or _is_json_file(name))


def _is_json_file(name: str) -> bool:
    return name.endswith(".json") and os.path.isfile(name)


def catalog_name(name: str) -> str:
    if is_location(name):
        raise InvalidArgument(f"{name!r} is a path. This command changes a table, so name one, as 'namespace.table'.")
    return name


def pairs(ctx: click.Context, parameter: click.Parameter, given: Iterable[str]) -> dict[str, str]:
    parts = [text.partition("=") for text in given]
    if not all(key and sign for key, sign, _ in parts):
        raise click.BadParameter("Write it as KEY=VALUE.")  # not quoted: it may be a secret
    return {key: value for key, _, value in parts}


def terms(ctx: click.Context, parameter: click.Parameter, given: Iterable[str]) -> tuple[str, ...]:
    """A flag that may be repeated, or hold a list. A comma in parentheses or double quotes does not split it."""
    found = (term.strip() for text in given for term in re.findall(r'(?:"[^"]*"|\([^)]*\)|[^,])+', text))
    return tuple(term[1:-1] if re.fullmatch(r'"[^"]+"', term) else term for term in found if term)


def duration(ctx: click.Context, parameter: click.Parameter, text: str | None) -> timedelta | None:
    if text is None or text == "0":
        return None if text is None else timedelta()
    if match := re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
        return timedelta(seconds=float(match[1]) * _SECONDS[match[2]])
    raise click.BadParameter(f"{text!r} is not a duration. Give a number and a unit: 30s, 15m, 12h, 5d or 2w.")


def moment(ctx: click.Context, parameter: click.Parameter, text: str | None) -> datetime | None:
    try:
        if text is None or (parsed := datetime.fromisoformat(text)).utcoffset() is not None:
            return None if text is None else parsed
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a time with an offset. Write it as 2026-03-25T09:00Z.")


def schema_file(ctx: click.Context, parameter: click.Parameter, path: str | None) -> list[dict[str, Any]] | None:
    """The columns in a JSON file, or on standard input for "-": a list of them, or all that `describe` prints."""
    if path is None:
        return None
    try:
        with click.open_file(path, "rb") as file:
            document = json.loads(file.read())
    except OSError as error:
        raise click.BadParameter(f"{str(path)!r} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{str(path)!r} is not JSON ({error}). Correct it.") from None
    columns = document.get("columns") if isinstance(document, dict) else document
    if not (columns and isinstance(columns, list) and all(isinstance(column, dict) for column in columns)):
        example = '[{"name": "id", "type": "long"}]'
        raise click.BadParameter(f"{str(path)!r} holds no list of columns. Write one as {example}.")
    return columns


def combined(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _remember(ctx: click.Context, parameter: click.Parameter, value: Any) -> None:
    if parameter.name == "properties":
        ctx.obj.properties |= pairs(ctx, parameter, value)
    elif value:
        setattr(ctx.obj, str(parameter.name), value)


def _session_option(*names: str, **settings: Any) -> Callable[[F], F]:
    return click.option(*names, expose_value=False, callback=_remember, **settings)


catalog_options = combined(
    _session_option("--catalog", "catalog_name", metavar="NAME", help="A catalog from .pyiceberg.yaml or PYICEBERG_*."),
    _session_option(
        *("-p", "--property", "properties"),
        metavar="KEY=VALUE",
        multiple=True,
        help="A property of the catalog or its storage, such as uri=... Repeatable.",
    ),
    _session_option("--debug", is_flag=True, help="Show the traceback of an error."),
)
in_session = combined(catalog_options, click.pass_obj)


def format_option(flag: str = "--format") -> Callable[[F], F]:
    choices = click.Choice(["table", "json", "csv"])
    return click.option(flag, "output_format", type=choices, default="table", help="How to print the result.")


branch_option = click.option(
    "--branch", default="main", metavar="NAME", show_default=True, help="The Iceberg branch to use."
)
consent_options = combined(
    click.option("--dry-run", is_flag=True, help="Show what would happen, and change nothing."),
    click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation."),
)
snapshot_options = combined(
    click.option("--snapshot-id", metavar="ID", help="Use this snapshot, not the current one."),
    click.option("--ref", metavar="NAME", help="Use this branch or tag, not main."),
)
as_of_option = click.option(
    "--as-of", metavar="TIME", callback=moment, help="Use the table as it was at this time, such as 2026-03-25T09:00Z."
)
