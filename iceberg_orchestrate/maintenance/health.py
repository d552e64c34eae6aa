"""A table's health, from metadata alone, and the maintenance that it calls for."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any, Literal

import orjson

from ..commit.manifest_layout import scattered
from ..errors import UnsupportedFeature
from ..scan.planning import FileTask
from ..spec.history import changes_rows, clock_problem, snapshots_after
from ..spec.ignored_properties import ignored_properties, unmet_demands
from ..spec.java_rules import name_clashes
from ..spec.leases import leases_of, parse_lease_name
from ..spec.metadata import TableMetadata, now_ms
from ..spec.row_counts import rows_changed
from ..storage.manifest_reader import read_manifest_list
from ..storage.state import TableState
from .branches import BranchStatus, branch_statuses, stale_after
from .compaction_plan import _LARGE, _SMALL, CompactionOptions, choose_groups, files_to_consider, is_small
from .expiry import Expiry, choose_expired, reclaimable
from .policy import MaintenancePolicy, property_that_sets
from .results import Figures, human_bytes
from .words import age_in_words, counted

FindingKind = Literal[
    "small_files",
    "deletes",
    "layout",
    "manifests",
    "snapshots",
    "metadata_size",
    "stale_lease",
    "stale_branch",
    "ignored_property",
    "column_name",
    "clock",
]

_LARGE_METADATA_BYTES = 16 << 20
_NAMED_REFS = 3
# The fields of a policy that must be true for `maintain` to take an action.
_SWITCHES = {
    "compact": ("enabled", "compact"),
    "rewrite_manifests": ("enabled",),
    "expire_snapshots": ("enabled", "expire"),
}
_BRANCH_ORIGINS = {
    "audit": " is left from an audit that did not pass, and",
    "spark": " is left from a Spark write, and",
}


@dataclass(frozen=True)
class Finding:
    """One problem that `Table.health` found, and what fixes it.

    Attributes:
        kind: "small_files", "deletes", "layout", "manifests", "snapshots", "metadata_size", "stale_lease",
            "stale_branch", "ignored_property", "column_name" or "clock".
        message: What is wrong, and against which threshold.
        action: The name of the `Table` method that would help. Empty if none would.
        subject: The consumer, lease or branch to give that method, if it takes one.
        policy: The policy under which `Table.maintain` fixes it. None if `maintain` does not.
    """

    kind: FindingKind
    message: str
    action: str
    subject: str = ""
    policy: MaintenancePolicy | None = None


@dataclass(frozen=True)
class ConsumerLag:
    """How far a consumer is behind the table that it reads.

    Attributes:
        consumer: The consumer's name.
        target: The table that it writes to.
        lease: The tag that keeps its unread snapshots from expiry.
        snapshot_id: The snapshot that the lease points to.
        snapshots_behind: The number of unread snapshots that changed rows. None if the lease is on no branch any more.
        rows_behind: The number of rows that those snapshots changed.
        seconds_behind: The age of the oldest unread snapshot.
        stale: Whether that age has reached the policy's `stale_lease_after`, or the lease is on no branch.
    """

    consumer: str
    target: str
    lease: str
    snapshot_id: int
    snapshots_behind: int | None
    rows_behind: int
    seconds_behind: float
    stale: bool


@dataclass(frozen=True)
class Health:
    """What `Table.health` reports: the table's figures, and the problems that it has under a policy.

    Attributes:
        table: The table's name.
        figures: Its counts of files, rows, manifests and snapshots.
        small_files: The number of data files under 75% of the target size.
        compactable_files: The number of data files that `maintain` would rewrite.
        delete_records: The number of records in the delete files that readers have to apply.
        metadata_bytes: The size of the table's metadata, uncompressed. Every commit writes it again.
        expirable_snapshots: The number of snapshots that are past retention.
        reclaimable_files: The number of files that expiring them would delete.
        reclaimable_bytes: The size of those files.
        consumers: The lag of each consumer that holds a lease. A stale one is also a finding.
        findings: The problems, each with what fixes it.
        branches: Every branch but main. A stale one is also a finding.
        ignored_properties: Standard Iceberg properties that the table sets and this library ignores.
        held_back: A sentence for each lease, tag or Flink job that keeps more history than retention asks for.
    """

    table: str
    figures: Figures
    small_files: int
    compactable_files: int
    delete_records: int
    metadata_bytes: int
    expirable_snapshots: int
    reclaimable_files: int
    reclaimable_bytes: int
    consumers: tuple[ConsumerLag, ...]
    findings: tuple[Finding, ...]
    branches: tuple[BranchStatus, ...] = ()
    ignored_properties: tuple[str, ...] = ()
    held_back: tuple[str, ...] = ()

    @property
    def healthy(self) -> bool:
        """True if there is no finding."""
        return not self.findings

    def calls_for(self, action: str) -> bool:
        """Whether a finding names this action as its fix.

        Args:
            action: The name of a `Table` method, such as "compact".
        """
        return any(finding.action == action for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        """The same as plain JSON values, with snapshot ids as text."""
        consumers, branches = (
            [asdict(each) | {"snapshot_id": str(each.snapshot_id)} for each in group]
            for group in (self.consumers, self.branches)
        )
        findings = [{key: value for key, value in vars(f).items() if key != "policy"} for f in self.findings]
        lists: dict[str, Any] = {"consumers": consumers, "findings": findings, "branches": branches}
        lists |= {"ignored_properties": list(self.ignored_properties), "held_back": list(self.held_back)}
        return asdict(self) | {"healthy": self.healthy} | lists


def compaction_options(policy: MaintenancePolicy) -> CompactionOptions:
    return CompactionOptions(
        policy.strategy, policy.sort_by, policy.target_file_size_bytes, policy.min_input_files, policy.min_deleted_ratio
    )


def assess(state: TableState, given: MaintenancePolicy) -> Health:
    metadata = state.metadata
    policy, head, figures = given.for_table(metadata.properties), metadata.head(), Figures.of(state)
    options = compaction_options(policy)
    tasks = files_to_consider(state, head, options)
    compactable = [task for group in choose_groups(metadata, tasks, options) for task in group]
    target = options.target_bytes(metadata)
    findings = list(_file_findings(metadata, tasks, compactable, policy, figures))
    if figures.manifests > policy.max_manifests and scattered(metadata, read_manifest_list(state, head)):
        message = f"{figures.manifests:,} manifests slow down planning. The limit is {policy.max_manifests:,}."
        findings.append(Finding("manifests", message, "rewrite_manifests"))
    expiry = choose_expired(metadata, policy.older_than, policy.retain_last)
    freed = reclaimable(state, expiry)
    expires = metadata.flag("gc.enabled", True)
    if (expiry.snapshots or expiry.refs) and expires:
        findings.append(_expiry_finding(metadata, expiry, sum(freed.values()), policy))
    findings = [_for_maintain(finding, finding.action, given, metadata) for finding in findings]
    metadata_bytes = len(orjson.dumps(metadata.document))
    if metadata_bytes > _LARGE_METADATA_BYTES:
        large = _metadata_finding(metadata, metadata_bytes, given)
        findings.append(replace(large, message=" ".join([large.message, *expiry.held_back])))
    if problem := clock_problem(metadata):
        findings.append(Finding("clock", problem, ""))
    findings += [Finding("ignored_property", message, "set_properties") for message in unmet_demands(metadata)]
    findings += [_name_finding(*clash) for clash in name_clashes(metadata.schema, metadata.specs.values()).items()]
    consumers, branches = consumer_lags(metadata, policy), branch_statuses(metadata, policy)
    findings += [_lease_finding(lag, consumers, policy) for lag in consumers if lag.stale]
    findings += [_branch_finding(b, policy) for b in branches if b.stale and not (expires and b.name in expiry.refs)]
    return Health(
        table=state.name,
        figures=figures,
        small_files=sum(is_small(task, target) for task in tasks),
        compactable_files=len(compactable),
        delete_records=sum({d.file.key: d.file.record_count for task in tasks for d in task.deletes}.values()),
        metadata_bytes=metadata_bytes,
        expirable_snapshots=len(expiry.snapshots),
        reclaimable_files=len(freed),
        reclaimable_bytes=sum(freed.values()),
        consumers=consumers,
        findings=tuple(findings),
        branches=branches,
        ignored_properties=ignored_properties(metadata),
        held_back=expiry.held_back if expires else (),
    )


def _for_maintain(finding: Finding, action: str, given: MaintenancePolicy, metadata: TableMetadata) -> Finding:
    """With the policy that mends it, or else with the setting that keeps `maintain` from doing so."""
    policy = given.for_table(metadata.properties)
    if off := next((name for name in _SWITCHES[action] if not getattr(policy, name)), None):
        key = property_that_sets(off, metadata.properties)
        setting = f"the table property {key} is false" if key else f"the policy has {off}=False"
        return replace(finding, message=f"{finding.message} Maintenance leaves this alone while {setting}.")
    return replace(finding, policy=given)


def _are(number: int, noun: str) -> str:
    return f"{counted(number, noun)} {'is' if number == 1 else 'are'}"


def _file_findings(
    metadata: TableMetadata,
    tasks: Sequence[FileTask],
    compactable: Sequence[FileTask],
    policy: MaintenancePolicy,
    figures: Figures,
) -> Iterator[Finding]:
    target = compaction_options(policy).target_bytes(metadata)
    small_in = Counter(task.file.partition_key for task in compactable if is_small(task, target))

    def reason(task: FileTask) -> str:
        if task.deletes:
            return "deletes"
        if is_small(task, target) and small_in[task.file.partition_key] >= policy.min_input_files:
            return "small"
        if task.file.spec_id != metadata.spec.id:
            return "spec"
        return "large" if task.size_bytes > target * _LARGE else "other"

    def phrases(count: int, noun: str, rest: str) -> list[str]:
        return [f"{_are(count, noun)} {rest}"] if count else []

    with contextlib.suppress(UnsupportedFeature):  # what cannot be rewritten calls for nothing
        metadata.spec.require_known_transforms()
        counts, of_target = Counter(map(reason, compactable)), f"of the target size of {human_bytes(target)}"
        if counts["small"]:
            message = (
                f"{_are(counts['small'], 'small data file')} under {_SMALL:.0%} {of_target}. "
                f"A partition is compacted once it has {policy.min_input_files:,}."
            )
            yield Finding("small_files", message, "compact")
        dangling = figures.delete_files - len({delete.file.key for task in tasks for delete in task.deletes})
        rule = (
            f"A file is rewritten once {policy.min_deleted_ratio:.0%} of its rows are deleted, or with its partition."
        )
        deletes = phrases(counts["deletes"], "data file", f"read through delete files. {rule}")
        deletes += phrases(max(0, dangling), "delete file", "no longer needed by any data file.")
        if deletes:
            yield Finding("deletes", " ".join(deletes), "compact")
        layout = phrases(counts["large"], "data file", f"over {_LARGE:.0%} {of_target}.")
        layout += phrases(counts["spec"], "data file", "in an older partition spec.")
        if policy.strategy != "binpack":  # bin-packing takes the others only along with files that are named above
            order = ", ".join(policy.sort_by) or "the table's sort order"
            layout += phrases(counts["other"], "data file", f"not clustered by {order} ({policy.strategy}).")
        if layout:
            yield Finding("layout", " ".join(layout), "compact")


def _expiry_finding(metadata: TableMetadata, expiry: Expiry, freed_bytes: int, policy: MaintenancePolicy) -> Finding:
    sentences = []
    if expiry.snapshots:
        newest = counted(policy.retain_last, "snapshot")
        kept = f"{age_in_words(policy.older_than)} of history and at least" if policy.older_than else "only the newest"
        sentences.append(f"{_are(len(expiry.snapshots), 'snapshot')} past retention, which keeps {kept} {newest}.")
    for name in expiry.refs[:_NAMED_REFS]:
        ref = metadata.refs[name]
        limit = timedelta(milliseconds=ref.max_ref_age_ms or metadata.number("history.expire.max-ref-age-ms", 0))
        sentences.append(f"The {ref.type} {name!r} is past its maximum age of {age_in_words(limit)}.")
    if (more := len(expiry.refs) - _NAMED_REFS) > 0:
        sentences.append(f"So {'is' if more == 1 else 'are'} {more:,} more.")
    sentences += [f"Expiry would free {human_bytes(freed_bytes)}."] if freed_bytes else []
    return Finding("snapshots", " ".join(sentences), "expire_snapshots")


def _metadata_finding(metadata: TableMetadata, size: int, given: MaintenancePolicy) -> Finding:
    """It offers the retention that leaves half the limit, if history is what makes the metadata large."""
    message = f"Every commit writes {human_bytes(size)} of metadata. The limit is {human_bytes(_LARGE_METADATA_BYTES)}."
    times = sorted((snapshot.timestamp_ms for snapshot in metadata.snapshots.values()), reverse=True)
    history = sum(len(orjson.dumps(metadata.document.get(key, []))) for key in ("snapshots", "snapshot-log"))
    if (room := _LARGE_METADATA_BYTES - (size - history)) <= 0 or not times:
        return Finding("metadata_size", f"{message} Its properties and schemas are too large.", "set_properties")
    age = timedelta(seconds=max(0, now_ms() - times[len(times) * room // history // 2]) // 1000)
    age = timedelta(days=age.days) or timedelta(hours=age.seconds // 3600) or age
    finding = Finding("metadata_size", f"{message} Keep at most {age_in_words(age)} of history.", "set_properties")
    if key := property_that_sets("older_than", metadata.properties):
        return replace(finding, message=f"{finding.message} The table property {key} sets that.")
    shorter = replace(given, older_than=min(age, given.older_than))
    return (
        _for_maintain(finding, "expire_snapshots", shorter, metadata) if metadata.flag("gc.enabled", True) else finding
    )


def _name_finding(column: str, source: str) -> Finding:
    message = (
        f"The column {column!r} has the name of a partition field on {source!r}, so Spark, Trino and Flink cannot "
        "load the table. Rename the column."
    )
    return Finding("column_name", message, "rename_column")


def _lease_finding(lag: ConsumerLag, everyone: Sequence[ConsumerLag], policy: MaintenancePolicy) -> Finding:
    problem = "last read a snapshot that is on no branch any more, and holds it back from expiry."
    if lag.snapshots_behind is not None:
        problem = (
            f"has left a write unread for {age_in_words(timedelta(seconds=lag.seconds_behind))}, and holds back "
            f"expiry. The limit is {age_in_words(policy.stale_lease_after)}."
        )
    message = f"Consumer {lag.consumer!r} into {lag.target} {problem} Run it or, if it is gone, release its lease."
    # A consumer's name releases its leases for all targets.
    is_alone = sum(other.consumer == lag.consumer for other in everyone) == 1
    return Finding("stale_lease", message, "release_lease", lag.consumer if is_alone else lag.lease)


def _branch_finding(branch: BranchStatus, policy: MaintenancePolicy) -> Finding:
    message = (
        f"The branch {branch.name!r}{_BRANCH_ORIGINS.get(branch.kind, '')} has been idle for "
        f"{age_in_words(timedelta(seconds=branch.seconds_idle))}. The limit is "
        f"{age_in_words(stale_after(branch.kind, policy))}. If nobody needs its rows, drop it."
    )
    return Finding("stale_branch", message, "drop_branch", branch.name)


def consumer_lags(metadata: TableMetadata, policy: MaintenancePolicy) -> tuple[ConsumerLag, ...]:
    lags = []
    for name, lease in sorted(leases_of(metadata).items()):
        heads = map(metadata.head, metadata.branches)
        ways = (snapshots_after(metadata, lease.snapshot_id, head, past_erasures=True) for head in heads)
        since = next((way for way in ways if way is not None), None)
        unread = [snapshot for snapshot in since or () if changes_rows(snapshot)]
        seconds = max(0, now_ms() - unread[0].timestamp_ms) / 1000 if unread else 0.0
        consumer, target, _ = parse_lease_name(name)
        rows = sum(rows_changed([snapshot]).changed for snapshot in unread)
        stale = since is None or (bool(unread) and seconds >= policy.stale_lease_after.total_seconds())
        behind = None if since is None else len(unread)
        lags.append(ConsumerLag(consumer, target, name, lease.snapshot_id, behind, rows, seconds, stale))
    return tuple(lags)
