"""The commands that change what a table is: create, alter, rename and drop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from ..errors import InvalidArgument, did_you_mean
from .options import Session, catalog_name, consent_options, format_option, in_session, pairs, schema_file, terms
from .terminal import confirm


def _named_option(flag: str, name: str, form: str, text: str) -> Callable[[Any], Any]:
    """A repeatable flag that says something of one column, in a form such as NAME:TYPE."""
    sign = ":" if ":" in form else "="

    def by_name(ctx: click.Context, parameter: click.Parameter, given: Iterable[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for typed in given:
            column, _, value = typed.partition(sign)
            if not column or not value:
                raise click.BadParameter(f"Write {typed!r} as {form}.")
            if column in found:
                raise click.BadParameter(f"{column!r} is named twice. Name it once.")
            found[column] = value
        return found

    return click.option(flag, name, metavar=form, multiple=True, callback=by_name, help=f"{text} Repeatable.")


def _list_option(*names: str, text: str, metavar: str = "A,B") -> Callable[[Any], Any]:
    return click.option(*names, metavar=metavar, multiple=True, callback=terms, help=text)


def _properties_option(flag: str, name: str) -> Callable[[Any], Any]:
    text = "A property of the table. Repeatable."
    return click.option(flag, name, metavar="KEY=VALUE", multiple=True, callback=pairs, help=text)


def _columns(
    types: Mapping[str, str], docs: Mapping[str, str], required: tuple[str, ...] = (), keys: tuple[str, ...] = ()
) -> list[dict[str, Any]]:
    for flag, names in {"--doc": docs, "--required": required, "--key": keys}.items():
        for name in (name for name in names if name not in types):
            raise InvalidArgument(f"{flag} names {name!r}, which is not a new column. {did_you_mean(name, types)}")
    return [
        {"name": name, "type": kind, "required": name in required, "key": name in keys, "doc": docs.get(name)}
        for name, kind in types.items()
    ]


@click.command()
@click.argument("table")
@_named_option("--column", "types", "NAME:TYPE", "A column, such as id:long or 'tags:list<string>'.")
@_list_option("--required", text="The columns that cannot be null.")
@_list_option("--key", "keys", text="The columns that identify a row. They are required too.")
@_named_option("--doc", "docs", "NAME=TEXT", "A column's description.")
@click.option("--schema", metavar="FILE", callback=schema_file, help="The columns in JSON, as `describe` prints them.")
@_list_option("--partition-by", metavar="TERMS", text="The partitioning, such as day(ts),region.")
@_list_option("--sort-by", metavar="TERMS", text="The sort order, such as 'id,ts desc'.")
@_properties_option("--table-property", "properties_")
@click.option(
    "--format-version",
    type=click.IntRange(1, 3),
    default=2,
    metavar="N",
    help="The Iceberg format version: 1, 2 or 3; by default 2.",
)
@click.option("--if-not-exists", is_flag=True, help="Do nothing if the table exists.")
@format_option()
@in_session
def create(
    session: Session,
    table: str,
    schema: list[dict[str, Any]] | None,
    properties_: dict[str, str],
    output_format: str,
    **flags: Any,
) -> None:
    """Create an empty table, and its namespace if need be.

    Give its columns with --column, or with --schema.
    """
    from ..steps.table_changes import create_table
    from . import output

    declared = [flags.pop(name) for name in ("types", "docs", "required", "keys")]
    if schema and any(declared):
        raise click.UsageError("--schema cannot go with --column, --required, --key or --doc.")
    if not (schema or declared[0]):
        raise click.UsageError("Give the columns, with --column or --schema.")
    columns = schema or _columns(*declared)
    done = create_table(session.catalog, catalog_name(table), columns, properties=properties_, **flags)
    output.show_one(
        output_format, done, f"{table}: {'created' if done['changed'] else 'exists, and is left as it is'}."
    )


@click.command()
@click.argument("table")
@_named_option(
    "--rename-column", "rename_columns", "OLD=NEW", "Rename a column. The other flags then use the new name."
)
@_named_option("--add-column", "types", "NAME:TYPE", "Add an optional column; a.b:long adds to the struct a.")
@_named_option("--doc", "docs", "NAME=TEXT", "The description of an added column.")
@_named_option(
    "--widen-column", "widen_columns", "NAME:TYPE", "Give a column a wider type, such as id:long for an int."
)
@_list_option("--make-optional", text="Allow nulls in these columns.")
@_list_option("--drop-column", "drop_columns", text="Drop these columns.")
@_list_option("--partition-by", metavar="TERMS", text="The partitioning of new files: day(ts),region.")
@click.option("--unpartitioned", is_flag=True, help="Do not partition new files.")
@_list_option("--sort-by", metavar="TERMS", text="The order of new files: 'id,ts desc'.")
@click.option("--unsorted", is_flag=True, help="Do not sort new files.")
@_properties_option("--set-property", "set_properties")
@click.option(
    "--unset-property", "unset_properties", metavar="KEY", multiple=True, help="Remove a table property. Repeatable."
)
@click.option(
    "--format-version",
    type=click.IntRange(1, 3),
    metavar="N",
    help="Upgrade to this Iceberg format version. There is no way back.",
)
@consent_options
@format_option()
@in_session
def alter(session: Session, table: str, dry_run: bool, yes: bool, output_format: str, **flags: Any) -> None:
    """Change a table's columns, layout or properties in one commit.

    No data file is rewritten. It asks before it drops a column or upgrades the format.
    """
    from ..steps.table_changes import TableChanges, alter_table
    from . import output

    for layout, removal in {"partition_by": "unpartitioned", "sort_by": "unsorted"}.items():
        if (is_removed := flags.pop(removal)) and flags[layout]:
            raise click.UsageError(f"--{removal} cannot go with --{layout.replace('_', '-')}.")
        flags[layout] = () if is_removed else flags[layout] or None
    added = _columns(flags.pop("types"), flags.pop("docs"))
    changes, opened = TableChanges(add_columns=added, **flags), session.writable(table)
    words = "; ".join(changes.in_words())
    if not (dry_run or yes) and (changes.drop_columns or (changes.format_version or 0) > opened.format_version):
        alter_table(opened, changes, dry_run=True)  # a mistake shows before the question
        confirm(f"{table}: {words}? This cannot be undone.", yes)
    done = alter_table(opened, changes, dry_run=dry_run)
    outcome = f"{'would' if dry_run else 'altered to'} {words}" if done["changed"] else "nothing to change"
    output.show_one(output_format, done | {"dry_run": dry_run}, f"{table}{' (dry run)' * dry_run}: {outcome}.")


@click.command()
@click.argument("table")
@click.argument("new_name")
@format_option()
@in_session
def rename(session: Session, table: str, new_name: str, output_format: str) -> None:
    """Give a table another name.

    NEW_NAME is namespace.table, and may be in another namespace. The files stay where they are.
    """
    from ..steps.table_changes import rename_table
    from . import output

    done = rename_table(session.catalog, catalog_name(table), catalog_name(new_name))
    output.show_one(output_format, done, f"{table}: renamed to {new_name}.")


@click.command()
@click.argument("table")
@click.option("--branch", metavar="NAME", help="Drop this branch, and not the table.")
@click.option("--purge", is_flag=True, help="Also delete the table's files.")
@click.option("--if-exists", is_flag=True, help="Do nothing if it does not exist.")
@consent_options
@format_option()
@in_session
def drop(
    session: Session,
    table: str,
    branch: str | None,
    purge: bool,
    if_exists: bool,
    dry_run: bool,
    yes: bool,
    output_format: str,
) -> None:
    """Remove a table from the catalog, or a branch from a table.

    Data files are deleted only with --purge.
    """
    from ..steps.table_changes import Drop
    from . import output

    target = Drop(catalog_name(table), branch, purge)
    found = target.find(session.catalog, if_exists)
    if branch is not None:
        what = f"the branch {branch!r}" + (f", at snapshot {found.snapshot_id}" if found else "")
    else:
        what = f"the table, {'deleting its files for good' if purge else 'leaving its data files'}"
    if found and not dry_run:
        confirm(f"{table}: drop {what}?", yes)
        target.apply(session.catalog, found)
    outcome = f"{'would drop' if dry_run else 'dropped'} {what}" if found else "nothing to drop"
    record = target.outcome(found) | {"dry_run": dry_run}
    output.show_one(output_format, record, f"{table}{' (dry run)' * dry_run}: {outcome}.")
