"""Where each metadata key belongs. A key that would be ignored, and so change what is written, is refused."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Mapping
from typing import Any

from ..errors import InvalidArgument, Setting
from . import merges

logger = logging.getLogger("iceberg_orchestrate")

FULL_REFRESH_TAG = "iceberg/full_refresh"

RUN_TIME = ("write_mode", "upsert_options", "on_rerun", "schema_update_mode", "partition_spec_update_mode")
_PLACE = ("table", "schema", "partition_expr")
_LAYOUT = ("partition_by", "sort_by", "table_properties", "table_schema")
_INPUT = ("incremental", "columns", "where", "snapshot_id")
_ALL = (*RUN_TIME, *_PLACE, *_LAYOUT, *_INPUT, "branch", "timezone", "preview_rows")
_COSTLY_TO_MISS = ("write_mode", "incremental")  # without them, rows are replaced or doubled

# Other IO managers' keys: ours for each, and what their values mean. Any other value is the user's own note.
_TRANSLATED: dict[str, tuple[str, dict[object, str]]] = {
    "mode": ("write_mode", {"append": "append", "overwrite": "overwrite", "upsert": "upsert", "merge": "upsert"}),
    "write_disposition": ("write_mode", {"append": "append", "replace": "overwrite", "merge": "upsert"}),
    "schema_mode": ("schema_update_mode", {"merge": "update", "overwrite": "replace"}),
    "overwrite_schema": ("schema_update_mode", {True: "replace"}),
    "evolve_schema": ("schema_update_mode", {True: "update"}),
    "replace_schema": ("schema_update_mode", {True: "replace"}),
}
# Those that choose a mode in a way that has no translation, with ours to use instead.
_UNTRANSLATED = dict.fromkeys(("join_cols", "merge_predicate", "delta_merge_options"), "upsert_options")
_UNTRANSLATED |= {"delta_write_options": "write_mode", "time_column": "partition_expr"}

_SPELLINGS = {
    "evolve_schema": "the metadata schema_update_mode='update'",
    "replace_schema": "the metadata schema_update_mode='replace'",
    "repartition": "the metadata partition_spec_update_mode='update'",
    "full_refresh": f"the tag {FULL_REFRESH_TAG}=true",
    "format_version": "the metadata table_properties={'format-version': 3}",
    "together": "@published_together below @multi_asset",
    "protect_schema": "IcebergCatalogResource(protect_schema=True)",
    "schema": "columns in the metadata 'table_schema'",
    "table": "metadata 'table'",
}


def spelled(setting: Setting) -> str:
    if setting.name == "match_outside":
        return f"{setting} in upsert_options"
    if setting.name in merges.KEYS:
        nested = " or 'upsert_options'" * (setting.name == "on")
        return f"the metadata {setting.name!r}{nested}" if setting.value is None else f"the metadata {setting}"
    if setting.name in ("mode", "timezone", "on_rerun"):
        return f"the metadata {'write_' * (setting.name == 'mode')}{setting}"
    return _SPELLINGS.get(setting.name) or str(setting)


def output_settings(declared: Mapping[str, Any], given: Mapping[str, Any], tags: Mapping[str, str]) -> dict[str, Any]:
    """`declared` is the asset's or the output's metadata, and `given` what its function returned with the rows."""
    _check_spelling({**given, **declared})
    for key in (key for key in (*RUN_TIME, "incremental", "partition_expr") if key in tags and key not in declared):
        raise InvalidArgument(f"{key!r} is among the asset's tags, where it has no effect. Move it to the metadata.")
    for key in (
        key for key in ("branch", "incremental", "partition_expr") if given.get(key) not in (None, declared.get(key))
    ):
        raise InvalidArgument(
            f"The metadata {key!r} cannot be given at run time. Declare it on the asset or its input."
        )
    for key in (
        key
        for key in ("table", "schema", "timezone")
        if isinstance(given.get(key), str) and given[key] != declared.get(key)
    ):
        logger.warning(
            "The metadata %r does not change the write when it is given at run time. Declare it on the asset.", key
        )
    late = {key: value for key, value in given.items() if key in (*RUN_TIME, *_LAYOUT, "preview_rows")}
    return _translated(declared) | late


def input_settings(own: Mapping[str, Any], upstream: Mapping[str, Any]) -> dict[str, Any]:
    """The input's metadata, and what its upstream says of the table."""
    _check_spelling(own)
    for key in (key for key in (*RUN_TIME, *_LAYOUT) if key in own):
        raise InvalidArgument(f"The metadata {key!r} is on an input, where it has no effect. Move it to the asset.")
    merges.require_none_on_input(own)
    for key in (key for key in _PLACE if key in own and own[key] != upstream.get(key, own[key])):
        raise InvalidArgument(
            f"This input's {key!r} differs from that of its upstream asset. Declare it only on that asset."
        )
    return {key: own[key] for key in _PLACE if key in own} | dict(upstream)


def require_input_keys_on_inputs(metadata: Mapping[str, Any], has_plain_inputs_only: bool) -> None:
    """An asset without inputs may use these words to describe itself."""
    if metadata.get("incremental") not in (None, False) and has_plain_inputs_only:
        raise InvalidArgument(
            "The metadata 'incremental' is on the asset, where it has no effect. Put it on the input, as in "
            "ins={'source': AssetIn(metadata={'incremental': True})}."
        )
    for key in (key for key in ("where", "snapshot_id") if key in metadata):
        logger.warning("The metadata %r belongs on an input, and has no effect on an output.", key)


def _translated(metadata: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(metadata)
    for key, (ours, values) in _TRANSLATED.items():
        value = getattr(metadata.get(key), "value", metadata.get(key))  # they have enums for these
        if key == "mode" and value in ("error", "ignore") and ours not in metadata:
            raise InvalidArgument(
                f"The metadata mode={value!r} has no equivalent in the Iceberg IO manager. Give 'write_mode' instead."
            )
        meaning = values.get(value) if isinstance(value, str | bool) else None
        if meaning is None:
            continue
        chosen = getattr(found.setdefault(ours, meaning), "value", found[ours])
        if chosen != meaning and (chosen, meaning) != ("merge", "upsert"):  # an upsert is a merge
            raise InvalidArgument(f"The metadata {key}={value!r} contradicts {ours}={found[ours]!r}. Keep one.")
    for key in (key for key in _UNTRANSLATED if key in metadata and _UNTRANSLATED[key] not in metadata):
        problem = f"The metadata {key!r} means nothing to the Iceberg IO manager. Use {_UNTRANSLATED[key]!r}"
        if "write_mode" not in found:
            raise InvalidArgument(f"{problem}; or, if an overwrite is meant, say so with 'write_mode'.")
        logger.warning("%s.", problem)
    return found


def _check_spelling(metadata: Mapping[str, Any]) -> None:
    """Metadata is free-form, so a key that only looks misspelt gets a warning, unless ignoring it would do harm."""
    for key in metadata.keys() - {*_ALL, *_TRANSLATED}:
        for meant in difflib.get_close_matches(key.casefold(), _ALL, n=1, cutoff=0.89):
            message = f"The metadata key {key!r} means nothing to the Iceberg IO manager. Did you mean {meant!r}?"
            if meant in _COSTLY_TO_MISS and meant not in metadata:
                raise InvalidArgument(message)
            logger.warning("%s", message)
