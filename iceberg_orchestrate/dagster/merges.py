"""Which metadata declares a merge. Metadata is free-form, so words such as "history" may be the user's own notes."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Mapping
from typing import Any

from ..errors import InvalidArgument, InvalidFilter, require_choice
from ..run import MERGE_OPTIONS
from ..spec.expressions import Expression
from ..spec.filter_parser import parse_filter
from ..spec.partitioning import as_list
from ..steps.actions import MERGE, UPSERT

logger = logging.getLogger("iceberg_orchestrate")

KEYS = ("on", *MERGE_OPTIONS)
_FLAGS = {"when_matched_update_all": "update", "when_not_matched_insert_all": "insert"}
_NESTED = ("join_cols", *_FLAGS, "match_outside", *KEYS)

_COLUMNS, _FLAG = (str | list | tuple, "a list of columns"), (bool, "True or False")
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("on", "join_cols", "order_by", "exclude", "track"), _COLUMNS),
    **dict.fromkeys(("history", *_FLAGS), _FLAG),
    "delete_when": (str | Expression, "a filter"),
    "delete_missing": (bool | str | Expression, "True, False or a filter"),
    "match_outside": (str, "'warn', 'allow' or 'error'"),
}


def merge_arguments(mode: str | None, declared: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `output_from`; none if the output is no merge. What is `given` at run time wins."""
    own = {key: value for key, value in {**declared, **given}.items() if key in KEYS and value is not None}
    nested = _nested(declared), _nested(given)
    is_other_mode = mode not in (None, UPSERT, MERGE)
    if is_other_mode and "write_mode" in given and not nested[1] and not _is_clearly_merge(given):
        return {}  # the declared options wait for another run
    has_key = _fits("on", own.get("on"))
    if not any(nested) and (is_other_mode or not (mode or has_key)):
        _report_idle(own, mode)
        return {}
    # An upsert that names its key as dagster-iceberg does may have had such notes before they meant anything.
    may_have_notes = not has_key and mode != MERGE
    _check_spelling(declared, own.keys() | nested[0].keys(), refuses=not may_have_notes)
    notes = _notes(own, nested[0] | nested[1]) if may_have_notes else []
    options = _joined(declared, nested[0], notes) | _joined(given, nested[1], notes)
    flags = {name: options.pop(key, True) for key, name in _FLAGS.items()}
    return {**options, "upsert": flags}


def require_none_on_input(metadata: Mapping[str, Any]) -> None:
    """On an input they would be ignored, and a changelog appended as it is."""
    for key in (key for key in KEYS if _fits(key, metadata.get(key))):
        problem = f"The metadata {key!r} is on an input, where it has no effect. Move it to the asset."
        if _is_clearly_merge(metadata) or (key == "on" and metadata.get("incremental") == "changelog"):
            raise InvalidArgument(problem)
        logger.warning("%s", problem)


def _nested(metadata: Mapping[str, Any]) -> dict[str, Any]:
    given = metadata.get("upsert_options")
    options = given.model_dump() if given is not None and hasattr(given, "model_dump") else given
    if options is not None and not isinstance(options, Mapping):
        raise InvalidArgument(f"The metadata 'upsert_options' cannot be {options!r:.80}. Give a dict.")
    for key in options or ():
        require_choice("key of upsert_options", key, _NESTED)
    return dict(options or {})


def _joined(metadata: Mapping[str, Any], nested: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """The options inside upsert_options and those beside it, which have to agree."""
    found: dict[str, Any] = {}
    for key, value in (*nested.items(), *((key, metadata.get(key)) for key in KEYS if key not in notes)):
        if value is None:
            continue
        if not _fits(key, value):
            raise InvalidArgument(f"The metadata {key!r} cannot be {value!r:.80}. Give {_KINDS[key][1]}.")
        name, value = "on" if key == "join_cols" else key, list(as_list(value)) if _KINDS[key] is _COLUMNS else value
        if repr(found.setdefault(name, value)) != repr(value):  # by their text, since == on a filter makes a filter
            raise InvalidArgument(
                f"The metadata {key}={value!r} contradicts {found[name]!r} in upsert_options. Keep one."
            )
    return found


def _fits(key: str, value: object) -> bool:
    return isinstance(value, _KINDS[key][0])


def _is_filter(value: object) -> bool:
    try:
        return isinstance(parse_filter(value) if isinstance(value, str) else value, Expression)
    except InvalidFilter:
        return False


def _is_clearly_merge(metadata: Mapping[str, Any]) -> bool:
    """Whether it has values that nobody would write as a note."""
    missing, is_ordered = metadata.get("delete_missing"), _fits("order_by", metadata.get("order_by"))
    deletes = missing is True or _is_filter(missing) or _is_filter(metadata.get("delete_when"))
    return deletes or (is_ordered and (metadata.get("history") is True or _fits("on", metadata.get("on"))))


def _report_idle(own: Mapping[str, Any], mode: str | None) -> None:
    idle = [key for key, value in own.items() if _fits(key, value) and value is not False]
    if not idle:
        return
    problem = f"The metadata {', '.join(map(repr, idle))} has no effect, since this output is not a merge."
    advice = "To merge, use write_mode='merge'." if mode else "To merge, give its key, as in on=['id']."
    if _is_clearly_merge(own) and (mode is None or "on" in idle):
        raise InvalidArgument(f"{problem} Nothing was written. {advice} Otherwise rename or drop that metadata.")
    logger.warning("%s %s", problem, advice)


def _notes(own: Mapping[str, Any], nested: Mapping[str, Any]) -> list[str]:
    """The keys whose values no merge could take. A flag written as text is a mistake, and no note."""
    has_history = {**own, **nested}.get("history") is True
    notes = [
        key
        for key, value in own.items()
        if (not _fits(key, value) and str(value).lower() not in ("true", "yes", "1"))
        or (key == "track" and not has_history)
    ]
    for key in notes:
        logger.warning("The metadata %s=%.80r is taken as a note, and has no effect on the upsert.", key, own[key])
    return notes


def _check_spelling(declared: Mapping[str, Any], known: set[str], *, refuses: bool) -> None:
    """A merge without one of its options gives other rows."""
    for key in declared.keys() - set(KEYS):
        for meant in difflib.get_close_matches(key.casefold(), KEYS, n=1, cutoff=0.82):
            message = f"The metadata key {key!r} means nothing to the Iceberg IO manager. Did you mean {meant!r}?"
            if refuses and meant not in known and _fits(meant, declared[key]):
                raise InvalidArgument(message)
            logger.warning("%s", message)
