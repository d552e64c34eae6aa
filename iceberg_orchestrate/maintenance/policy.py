"""When a table needs maintenance, and how much history it keeps. Cheap to import: DAG files construct it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from typing import Any, get_args

from ..errors import ConfigurationError, InvalidArgument, did_you_mean, require_choice
from ..run import CompactionStrategy

PROPERTY_PREFIX = "orchestrate.maintenance."


@dataclass(frozen=True, kw_only=True)
class MaintenancePolicy:
    """When a table needs maintenance, and how much history it keeps.

    A table overrides these values with its properties `history.expire.max-snapshot-age-ms`,
    `history.expire.min-snapshots-to-keep`, `write.target-file-size-bytes` and `orchestrate.maintenance.<field>`.

    Args:
        enabled: Whether `maintain` does anything.
        compact: Whether it compacts data files.
        strategy: "binpack" combines files. "sort" and "zorder" also reorder whole partitions.
        sort_by: The columns for "sort" or "zorder". By default, the table's sort order.
        target_file_size_bytes: The size of compacted files, 512 MiB by default.
        min_input_files: How many small files a partition needs before they are combined.
        min_deleted_ratio: The share of a file's rows, from 0 to 1, that must be deleted to rewrite it for that.
        max_manifests: Manifests are rewritten once there are more than this.
        expire: Whether it expires snapshots.
        older_than: How much history to keep. Make it longer than a task can be retried or re-run.
        retain_last: The fewest snapshots to keep, whatever their age.
        remove_orphans: Whether it deletes orphan files. Finding them lists the table's whole folder.
        orphans_older_than: The age from which an orphan file is deleted.
        stale_lease_after: How long a consumer may leave a write unread before `health` reports it.
        stale_branch_after: How long a branch may be idle before `health` reports it.

    Raises:
        InvalidArgument: The strategy is unknown, an age is no timedelta or is negative, or a count is below 1.

    Example:
        >>> from datetime import timedelta
        >>> from iceberg_orchestrate import MaintenancePolicy
        >>> print(orders.maintain(MaintenancePolicy(older_than=timedelta(days=14))))
        shop.orders: nothing to do
    """

    enabled: bool = True
    compact: bool = True
    strategy: CompactionStrategy = "binpack"
    sort_by: tuple[str, ...] = ()
    target_file_size_bytes: int | None = None
    min_input_files: int = 5
    min_deleted_ratio: float = 0.3
    max_manifests: int = 50
    expire: bool = True
    older_than: timedelta = timedelta(days=5)
    retain_last: int = 1
    remove_orphans: bool = False
    orphans_older_than: timedelta = timedelta(days=3)
    stale_lease_after: timedelta = timedelta(days=7)
    stale_branch_after: timedelta = timedelta(days=30)

    def __post_init__(self) -> None:
        object.__setattr__(self, "sort_by", (self.sort_by,) if isinstance(self.sort_by, str) else tuple(self.sort_by))
        require_choice("compaction strategy", self.strategy, get_args(CompactionStrategy))
        for name in _AGES:
            if not isinstance(age := getattr(self, name), timedelta) or age < timedelta():
                raise InvalidArgument(f"The policy's {name} is {age!r}. Give a timedelta, such as timedelta(days=5).")
        if min(self.retain_last, self.min_input_files, self.max_manifests) < 1:
            raise InvalidArgument("The policy's retain_last, min_input_files and max_manifests must be 1 or more.")

    def for_table(self, properties: Mapping[str, str]) -> MaintenancePolicy:
        """Apply Iceberg's own retention and file size properties, and orchestrate.maintenance.<field-name>."""
        for key in properties:
            if key.startswith(PROPERTY_PREFIX) and key not in _PROPERTIES:
                raise ConfigurationError(
                    f"The table property {key} is not a known maintenance setting. {did_you_mean(key, _PROPERTIES)}"
                )
        overrides: dict[str, Any] = {}
        for key, name in _PROPERTIES.items():
            try:
                overrides |= {name: _parser(name)(properties[key])} if key in properties else {}
            except (ValueError, KeyError):
                raise ConfigurationError(
                    f"The table property {key} cannot be {properties[key]!r}. Correct it."
                ) from None
        return replace(self, **overrides)


_AGES = ("older_than", "orphans_older_than", "stale_lease_after", "stale_branch_after")
_STANDARD_PROPERTIES = {
    "history.expire.max-snapshot-age-ms": "older_than",
    "history.expire.min-snapshots-to-keep": "retain_last",
    "write.target-file-size-bytes": "target_file_size_bytes",
}
_PROPERTIES = _STANDARD_PROPERTIES | {
    PROPERTY_PREFIX + f.name.replace("_", "-") + "-ms" * (f.name in _AGES): f.name for f in fields(MaintenancePolicy)
}


def property_that_sets(field: str, properties: Mapping[str, str]) -> str | None:
    """The table's property that overrides this field of any policy, if it has one."""
    return next((key for key in reversed(_PROPERTIES) if _PROPERTIES[key] == field and key in properties), None)


def _parser(name: str) -> Callable[[str], Any]:
    if name in _AGES:
        return lambda text: timedelta(milliseconds=min(int(text), 10**13))
    if isinstance(getattr(MaintenancePolicy, name), bool):
        return lambda text: {"true": True, "false": False}[text.strip().lower()]
    if name == "sort_by":  # commas inside parentheses belong to a transform
        return lambda text: tuple(term.strip() for term in re.findall(r"(?:[^,(]|\([^)]*\))+", text))
    return {"strategy": str, "min_deleted_ratio": float}.get(name, int)
