"""The Run: who makes a write, and which unit of work it is."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Literal, get_args
from urllib.parse import quote

from .errors import InvalidArgument

# Summary keys are a stored format; docs/reference.md describes them. A change of meaning needs a new VERSION.
VERSION = "orchestrate.version"
RUN_ID = "orchestrate.run-id"
ORCHESTRATOR = "orchestrate.orchestrator"
JOB = "orchestrate.job"
STEP = "orchestrate.step"
PARTITION = "orchestrate.partition"
RUN_URL = "orchestrate.run-url"
WRITE_KEY = "orchestrate.write-key"
WRITE_MODE = "orchestrate.write-mode"
GENERATION = "orchestrate.generation"
INPUTS = "orchestrate.inputs"
ON_RERUN_KEY = "orchestrate.on-rerun"
REPLACES = "orchestrate.replaces"

# What a step may choose. They are here so that --help and the parsing of a DAG can have them without Arrow.
OnChange = Literal["error", "skip", "replace"]
BadRows = Literal["fail", "quarantine"]
WriteMode = Literal["append", "overwrite", "overwrite_partitions", "upsert", "merge"]
Reads = Literal["rows", "changelog", "partitions"]
MatchOutside = Literal["warn", "allow", "error"]
OnRerun = Literal["skip", "append", "error"]
Operation = Literal["append", "overwrite", "delete"]
CompactionStrategy = Literal["binpack", "sort", "zorder"]
RunOn = Literal["local", "ray"]
FormatVersion = Literal[1, 2, 3]

ON_CHANGE: tuple[OnChange, ...] = get_args(OnChange)
BAD_ROWS: tuple[BadRows, ...] = get_args(BadRows)
MODES: tuple[WriteMode, ...] = get_args(WriteMode)
READS: tuple[Reads, ...] = get_args(Reads)
MATCH_OUTSIDE: tuple[MatchOutside, ...] = get_args(MatchOutside)
ON_RERUN: tuple[OnRerun, ...] = get_args(OnRerun)
# What hosts pass on to NewFiles, under its names. Only `name` is spelt out.
NEW_FILES_OPTIONS = (
    *("load_name", "on_change", "bad_rows", "max_bad_share"),
    *("file_column", "max_files", "min_age", "loaded_until"),
)
MERGE_OPTIONS = ("order_by", "delete_when", "exclude", "delete_missing", "history", "track")

_RESERVED = ("orchestrate.", "added-", "deleted-", "removed-", "total-", "changed-", "source-snapshot-id")


@dataclass(frozen=True)
class Run:
    """Identifies a write, so that it happens once however often it is retried.

    The write's key is stored in its snapshot, and a later write with the same key and generation is skipped. So give
    each write to a table its own `step` or `key`. The Dagster and Airflow integrations make the Run for you.

    Args:
        id: The orchestrator's run id. It must be the same in every retry.
        orchestrator: The scheduler's name, such as "cron".
        job: The job or DAG.
        step: The step or task.
        partition: The partition or data interval that the step works on.
        key: A write key of your own. By default it is made of the five values above.
        generation: Counts deliberate re-runs. In a new one an overwrite, merge, update or delete runs again, and an
            append does what its `on_rerun` says.
        first_attempt_at: On a retry, when the first attempt began, with a time zone. If newer snapshots have been
            expired, an append raises `HistoryExpired` rather than risk doubling rows.
        url: A link to the run, stored in the snapshot.
        inputs: The snapshot id that the run read of each table, by name, stored for lineage.
        labels: Further entries for the snapshot's summary.

    Raises:
        InvalidArgument: `id` or `key` is empty, a label's name is reserved, or `first_attempt_at` has no time zone.

    Example:
        >>> from iceberg_orchestrate import Run
        >>> run = Run("2026-03-01", job="nightly", step="load")
        >>> [orders.append([{"id": 3}], run=run).skipped for attempt in range(2)]
        [False, True]
    """

    id: str
    _: KW_ONLY
    orchestrator: str | None = None
    job: str | None = None
    step: str | None = None
    partition: str | None = None
    key: str | None = None
    generation: int | str = 0
    first_attempt_at: datetime | None = None
    url: str | None = None
    inputs: Mapping[str, int | str] = field(default_factory=dict, hash=False)
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not self.id:
            raise InvalidArgument(f"A Run's id must be text that is not empty, not {self.id!r}. Give the run's name.")
        if self.key == "":
            raise InvalidArgument("A Run's key must not be empty. Leave it out to use the default key.")
        if reserved := [key for key in self.labels if key == "operation" or key.startswith(_RESERVED)]:
            raise InvalidArgument(f"The label {reserved[0]!r} is a reserved key of the snapshot summary. Rename it.")
        started = self.first_attempt_at
        if started is not None and (not isinstance(started, datetime) or started.utcoffset() is None):
            raise InvalidArgument(f"first_attempt_at={started!r} is not a datetime with a time zone. Give one.")

    @property
    def write_key(self) -> str:
        """The text by which a retry finds this write in the table's history."""
        # Each part is escaped, so that two different runs never spell the same key.
        parts = (self.orchestrator, self.job, self.id, self.step, self.partition)
        return str(self.key or "/".join(quote(str("" if part is None else part), safe=":+|@ ") for part in parts))

    def tags(self) -> dict[str, str]:
        """The summary keys that say who wrote a snapshot."""
        url = self.url and re.sub(r"(?<=://)[^/]*@", "", self.url)  # credentials in a URL never reach a snapshot
        tags = {RUN_ID: self.id, ORCHESTRATOR: self.orchestrator, JOB: self.job, STEP: self.step}
        tags |= {PARTITION: self.partition, RUN_URL: url, "app-id": self.id, **self.labels}
        return {key: str(value) for key, value in tags.items() if value is not None}
