"""Options as dbt's users write them, and errors and warnings in those words."""

from __future__ import annotations

import copy
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..errors import IcebergError, InvalidArgument, Remedy, Setting, require_choice

_SPELLINGS = {
    "full_refresh": "--full-refresh",
    "repartition": "meta.iceberg.alter_table",
    "load_catalog()": "the plugin's `properties` in profiles.yml",
    "step": "ICEBERG_ORCHESTRATE_RUN_ID",
}


def options_in(given: Any, place: str, known: Sequence[str]) -> dict[str, Any]:
    """A copy of the options. One that is not known is refused, since a misspelt `mode` would overwrite the table."""
    if not isinstance(given, Mapping | None):
        raise InvalidArgument(f"{given!r} cannot be {place}. Give a mapping from options to their values.")
    # YAML reads the bare key `on` as true, and dbt's saved manifest has that as text.
    options = {"on" if key in (True, "true") else key: value for key, value in (given or {}).items()}
    for name in options:
        require_choice(f"option in {place}", name, known)
    return options


def spelled(setting: Setting) -> str:
    """A setting as it is written in a dbt project."""
    if setting.name in _SPELLINGS:
        return _SPELLINGS[setting.name]
    if setting.name.endswith(")"):
        return f"{setting} in Python"
    name = f"meta.iceberg.{setting.name}"
    return name if setting.value is None else f"`{name}: {json.dumps(setting.value, default=str)}`"


def log() -> Any:
    """dbt's log."""
    from dbt.adapters.events.logging import AdapterLogger

    return AdapterLogger("Iceberg")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        worded = copy.copy(record)  # other handlers get the same record
        if isinstance(record.args, tuple):
            kinds = Remedy | IcebergError
            worded.args = tuple(part.worded(spelled) if isinstance(part, kinds) else part for part in record.args)
        log().warning(worded.getMessage())


_WARNINGS = _Warnings(logging.WARNING)


@contextmanager
def in_dbts_words() -> Iterator[None]:
    """Our errors as dbt's, which it shows beside the model's name. From now on, warnings go to its log."""
    from dbt_common.exceptions import DbtRuntimeError

    logging.getLogger("iceberg_orchestrate").addHandler(_WARNINGS)  # never removed, since threads share it
    try:
        yield
    except IcebergError as error:
        raise DbtRuntimeError(f"{type(error).__name__}: {error.worded(spelled)}") from error
