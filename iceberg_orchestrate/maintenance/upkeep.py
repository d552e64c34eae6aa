"""Doing what a table's health calls for, in the safe order."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from ..catalog.base import Handle
from ..commit.checkpoints import is_feeds_key, memory_keys
from ..commit.scratch import Scratch
from ..run import Run
from ..spec.expressions import Expression
from ..spec.metadata import TableMetadata
from ..storage.state import TableState
from ..write.companions import companions_of, logs_of
from .compaction import Executor, candidates, compact, plan
from .compaction_plan import CompactionUnit, into_units
from .compaction_units import run_unit
from .expiry import choose_expired, expire_snapshots
from .health import Health, assess, compaction_options
from .manifests import rewrite_manifests
from .orphans import remove_orphan_files
from .policy import MaintenancePolicy
from .results import Figures, MaintenanceResult, Progress

_FOR_COMPANIONS = ("compact", "expire", "older_than", "retain_last", "remove_orphans", "orphans_older_than")


@dataclass(frozen=True)
class MaintenanceReport:
    """What `maintain` did to one table. Printing it gives a line for each action.

    Attributes:
        table: The table's name.
        health: The table's health before maintenance. None if maintenance failed.
        actions: The result of each action, in the order in which they ran.
        error: Why it failed, when several tables are maintained. `Table.maintain` raises instead.
        companions: A report for each table that this library keeps beside it, such as a quarantine.
    """

    table: str
    health: Health | None = None
    actions: tuple[MaintenanceResult, ...] = ()
    error: str | None = None
    companions: tuple[MaintenanceReport, ...] = ()

    @property
    def before(self) -> Figures | None:
        """The figures before the first action."""
        return self.actions[0].before if self.actions else self.health.figures if self.health else None

    @property
    def after(self) -> Figures | None:
        """The figures after the last action."""
        return self.actions[-1].after if self.actions else self.before

    def to_json(self) -> dict[str, Any]:
        """The same as plain JSON values, with snapshot ids as text."""
        actions = [action.to_json() for action in self.actions]
        return {
            "table": self.table,
            "health": self.health and self.health.to_json(),
            "actions": actions,
            "error": self.error,
            **({"companions": [each.to_json() for each in self.companions]} if self.companions else {}),
        }

    def __str__(self) -> str:
        failure = [f"{self.table}: failed: {self.error}"] if self.error else []
        return "\n".join([*map(str, self.actions), *failure]) or f"{self.table}: nothing to do"


def plan_units(
    state: TableState, policy: MaintenancePolicy, where: str | Expression | None, max_units: int
) -> list[dict[str, Any]]:
    policy = policy.for_table(state.metadata.properties)
    options = compaction_options(policy)
    groups = plan(state, candidates(state, where, options), options) if policy.enabled and policy.compact else []
    return [unit.to_json() for unit in into_units(state.metadata, groups, options, max_units)]


def run_planned_unit(handle: Handle, document: dict[str, Any]) -> dict[str, Any]:
    def run(state: TableState) -> dict[str, Any]:
        scratch = Scratch()
        try:
            return run_unit(state, CompactionUnit.from_json(document), scratch).to_json(state.metadata)
        except BaseException:
            scratch.discard(state.storage)
            raise

    return handle.read(run)


def maintain(
    handle: Handle,
    given: MaintenancePolicy,
    executor: Executor | None,
    dry_run: bool,
    run: Run | None,
    progress: Progress,
    may_compact: bool = True,
) -> MaintenanceReport:
    """Rewrites come first, so that expiry can free what they replace, and orphan removal last."""

    def survey(state: TableState) -> tuple[TableMetadata, Health]:
        return state.metadata, assess(state, given)

    metadata, first = handle.read(survey)
    policy, health = given.for_table(metadata.properties), first
    actions: list[MaintenanceResult] = []
    if not policy.enabled:
        return MaintenanceReport(handle.name, first)

    def record(result: MaintenanceResult) -> tuple[TableMetadata, Health]:
        actions.append(result)
        return handle.read(survey) if result.snapshot_ids else (metadata, health)

    def is_held_back() -> bool:
        """Then expiry runs even if it can remove nothing, so that its result says why."""
        expiry = choose_expired(metadata, policy.older_than, policy.retain_last)
        return bool(expiry.held_back) and metadata.flag("gc.enabled", True)

    if may_compact and policy.compact and health.calls_for("compact"):
        options = compaction_options(policy)
        metadata, health = record(
            compact(
                handle,
                None,
                options,
                partial_progress=False,
                executor=executor,
                dry_run=dry_run,
                run=run,
                progress=progress,
            )
        )
    if health.calls_for("rewrite_manifests"):
        metadata, health = record(rewrite_manifests(handle, "main", dry_run, run, progress))
    if policy.expire and (health.calls_for("expire_snapshots") or is_held_back()):
        record(expire_snapshots(handle, policy.older_than, policy.retain_last, dry_run, progress))
    if policy.remove_orphans and metadata.flag("gc.enabled", True):
        record(remove_orphan_files(handle, policy.orphans_older_than, False, dry_run, progress))
    # A companion has other columns, so only the policy's retention applies to it.
    kept = MaintenancePolicy(**{name: getattr(policy, name) for name in _FOR_COMPANIONS})
    has_companions = bool(memory_keys(metadata)) or any(map(is_feeds_key, metadata.properties))
    found = handle.read(partial(companions_of, handle)) if has_companions else []
    found += logs_of(handle.backend, handle.load()).values() if has_companions else ()
    companions = tuple(maintain(each, kept, None, dry_run, run, progress) for each in found)
    return MaintenanceReport(handle.name, first, tuple(actions), companions=companions)
