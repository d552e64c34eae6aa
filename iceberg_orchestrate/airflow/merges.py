"""The arguments of a merge: checked while the DAG is parsed, and read once they are rendered."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import InvalidArgument
from ..run import MERGE_OPTIONS, MODES
from ..spec.merge_options import require_no_track, require_one_order, require_stored
from .base import as_flag, as_names, bound_filter, is_flag

_FILTERS = ("where", "delete_when", "delete_missing")


def check_merge(options: Mapping[str, Any]) -> None:
    """The mistakes that show without the core, which imports Arrow. It makes these checks again when the task runs."""
    known = {name: value for name, value in options.items() if _is_final(value)}
    for name in ("order_by", "exclude", "track"):
        if not isinstance(known.get(name), str | list | tuple | None):
            raise InvalidArgument(f"{name}={known[name]!r} does not name columns. Give a name, or a list of names.")
    if isinstance(known.get("delete_when"), bool):
        raise InvalidArgument(f"delete_when={known['delete_when']} is not a filter. Give one, such as \"op = 'd'\".")
    history = as_flag("history", known.get("history"))
    asked = [name for name in MERGE_OPTIONS if known.get(name) and str(known[name]).strip().lower() != "false"]
    if asked and (mode := known.get("mode")) in MODES and mode not in ("upsert", "merge"):
        raise InvalidArgument(f"{asked[0]} does not apply to the mode {mode!r}. Use mode='merge', or drop {asked[0]}.")
    if history and _is_final(order := options.get("order_by")):
        require_one_order(as_names(order))
    if not history and _is_final(options.get("history")):
        require_no_track(known.get("track"))
    compared = (column for name in ("on", "order_by", "track") for column in as_names(known.get(name)))
    require_stored(compared, as_names(known.get("exclude")))


def with_bound_filters(options: Mapping[str, Any]) -> dict[str, Any]:
    """One dict of `parameters` serves all of a table's filters. A template renders a flag as text."""
    found = {name: value for name, value in options.items() if name != "parameters"}
    for name in [name for name in _FILTERS if isinstance(found.get(name), str)] or ["where"]:
        if name == "delete_missing" and is_flag(found[name]):
            found[name] = as_flag(name, found[name])
        else:
            found[name] = bound_filter(found.get(name), options.get("parameters"))
    return found


def scope_arguments(options: Mapping[str, Any]) -> list[str]:
    """The arguments that decide which rows `delete_missing` may delete."""
    names = [name for name in ("where", "delete_missing") if not is_flag(options.get(name))]
    has_parameters = any(isinstance(options[name], str) and ":" in options[name] for name in names)
    return names + ["parameters"] * has_parameters


def _is_final(value: object) -> bool:
    """False for a template, an XCom and anything else that only a run resolves."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, str) and _is_final(item) for item in value)
    return "{" not in value if isinstance(value, str) else isinstance(value, int | float | None)
