"""The page of `health --html`: one file, with no script and no request."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import resources

from ..api import overview
from ..api.overview import Commit
from ..api.table import Table
from ..maintenance.health import Health
from ..maintenance.policy import MaintenancePolicy
from ..maintenance.results import human_bytes
from ..version import __version__
from .markup import Child, Html, tag
from .phrases import counted, lag_status, row_changes

_SIZE_LIMITS = {"64K": 1 << 16, "1M": 1 << 20, "8M": 8 << 20, "32M": 32 << 20, "128M": 128 << 20, "512M": 512 << 20}
_MAX_DOTS = 400
_MAX_LANES = 6
_LISTED_RUNS = 5
_OPERATIONS = ("append", "overwrite", "delete", "replace")
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


@dataclass(frozen=True)
class Survey:
    health: Health
    files_by_size: Counter[int]  # by the index of the first limit that a data file is under
    commits: list[Commit]  # newest first


def survey(table: Table, policy: MaintenancePolicy) -> Survey:
    limits = list(_SIZE_LIMITS.values())
    sizes = Counter(bisect.bisect_right(limits, task.size_bytes) for task in table.scan().plan_files())
    return Survey(table.health(policy), sizes, overview.history(table)[:_MAX_DOTS])


def render(title: str, surveys: Sequence[Survey], failures: Mapping[str, str]) -> str:
    style = Html(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    ordered = sorted(surveys, key=lambda found: (found.health.healthy, found.health.table))
    healths = [found.health for found in ordered]
    made = f"As of {_time(datetime.now(UTC))} UTC, by iceberg-orchestrate {__version__}. All times are UTC."
    body = tag(
        "main",
        tag("header", tag("p.eyebrow", "Table health"), tag("h1", title), tag("p.quiet", made)),
        _totals(healths, len(failures)),
        [tag("p.finding.failed", tag("b", name), f" could not be read: {cause}") for name, cause in failures.items()],
        tag("section", _summary(healths)) if len(healths) > 1 else None,
        [_section(index, found) for index, found in enumerate(ordered)],
    )
    head = tag("head", _HEAD, tag("title", f"Health of {title}"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _totals(healths: Sequence[Health], failed: int) -> Html:
    tiles = {
        "Tables that need attention": f"{sum(not h.healthy for h in healths) + failed:,} of {len(healths) + failed:,}",
        "Current data": human_bytes(sum(h.figures.size_bytes for h in healths)),
        "Files to compact": f"{sum(h.compactable_files for h in healths):,}",
        "Expiry would free": human_bytes(sum(h.reclaimable_bytes for h in healths)),
        "Consumers behind": f"{sum(lag.snapshots_behind != 0 for h in healths for lag in h.consumers):,}",
    }
    return tag("dl.tiles", [tag("div", tag("dt", name), tag("dd", value)) for name, value in tiles.items()])


def _summary(healths: Sequence[Health]) -> Html:
    rows = (
        (
            tag("a", health.table, href=f"#table-{index}"),
            _status(health),
            f"{health.figures.records:,}",
            human_bytes(health.figures.size_bytes),
            f"{health.figures.data_files:,}",
            f"{health.compactable_files:,}",
            f"{health.figures.snapshots:,}",
            human_bytes(health.reclaimable_bytes),
        )
        for index, health in enumerate(healths)
    )
    return _grid(("Table", "Status"), ("Records", "Size", "Data files", "To compact", "Snapshots", "To free"), rows)


def _section(index: int, found: Survey) -> Html:
    health, figures = found.health, found.health.figures
    facts = [counted(figures.records, "record"), human_bytes(figures.size_bytes)]
    facts += [counted(figures.data_files, "data file"), counted(figures.snapshots, "snapshot")]
    facts += [counted(figures.delete_files, "delete file")] if figures.delete_files else []
    title = tag("div.title", tag("h2", health.table), _status(health))
    if not found.commits:
        return tag("section", title, tag("p.quiet", "The table has never been written."), id=f"table-{index}")
    return tag(
        "section",
        title,
        tag("p.quiet", " · ".join(facts)),
        [tag("p.finding", finding.message) for finding in health.findings],
        tag(
            "div.panels",
            _panel("Data files by size", _histogram(found.files_by_size)),
            _panel("What maintenance would free", _savings(health)),
        ),
        _panel("Snapshots over time, by writer and run", _timeline(found.commits, figures.snapshots)),
        _panel("Consumer lag", _lags(health)) if health.consumers else None,
        id=f"table-{index}",
    )


def _status(health: Health) -> Html:
    return tag("span.badge.good", "Healthy") if health.healthy else tag("span.badge.warn", "Needs attention")


def _panel(heading: str, content: Child) -> Html:
    return tag("div.panel", tag("h3", heading), content)


def _histogram(counts: Counter[int]) -> Html:
    if not counts:
        return tag("p.quiet", "The table has no data files.")
    labels = [*(f"< {limit}" for limit in _SIZE_LIMITS), "larger"]
    bars = (
        tag(
            "div",
            tag("span.count", f"{counts[index]:,}") if counts[index] else None,
            tag("span.bar", style=f"height:{counts[index] / max(counts.values()) * 88:.0f}px"),
            tag("span.label", label),
        )
        for index, label in enumerate(labels)
    )
    return tag("div.histogram", bars)


def _savings(health: Health) -> list[Html]:
    figures, stored = health.figures, health.figures.size_bytes + health.reclaimable_bytes
    return [
        _meter(
            f"{human_bytes(health.reclaimable_bytes)} in {counted(health.reclaimable_files, 'file')}",
            "that expiry would delete now",
            health.reclaimable_bytes / (stored or 1),
        ),
        _meter(
            f"{health.expirable_snapshots:,} of {counted(figures.snapshots, 'snapshot')}",
            "past retention",
            health.expirable_snapshots / (figures.snapshots or 1),
        ),
        _meter(
            f"{health.compactable_files:,} of {counted(figures.data_files, 'data file')}",
            "that compaction would rewrite",
            health.compactable_files / (figures.data_files or 1),
        ),
    ]


def _meter(amount: str, meaning: str, share: float) -> Html:
    return tag("div.saving", tag("p", tag("b", amount), " ", tag("span.quiet", meaning)), _track(share))


def _track(share: float, kind: str = "") -> Html:
    return tag("div.track", tag(f"span{kind}", style=f"width:{share:.1%}") if share else None)


def _timeline(commits: Sequence[Commit], total: int) -> Child:
    """A lane for each writer, and a dot for each snapshot, whose area follows its rows."""
    first, last = min(c.committed_at for c in commits), max(c.committed_at for c in commits)
    most = max(map(_rows_touched, commits)) or 1

    def dot(commit: Commit) -> Html:
        across = (commit.committed_at - first) / (last - first) if last > first else 1
        size = 7 + 11 * math.sqrt(max(0, _rows_touched(commit)) / most)
        facts = [f"run {commit.run_id or 'unknown'}", _time(commit.committed_at), commit.operation]
        facts += [f"{row_changes(vars(commit))} rows", f"snapshot {commit.snapshot_id}"]
        kind = f"i.dot{_operation_class(commit.operation)}{'' if commit.on_main else '.aside'}"
        return tag(kind, style=f"left:{across:.2%};--size:{size:.0f}px", title=" · ".join(facts))

    busiest = [name for name, _ in Counter(commit.writer for commit in commits).most_common(_MAX_LANES)]
    lanes: dict[str, list[Html]] = {name: [] for name in busiest}
    for commit in reversed(commits):
        lanes.setdefault(commit.writer if commit.writer in busiest else "other writers", []).append(dot(commit))
    seen = {commit.operation for commit in commits}
    legend = [tag("span", tag(f"i.dot.{name}"), name) for name in _OPERATIONS if name in seen]
    legend += [] if all(c.on_main for c in commits) else [tag("span", tag("i.dot.aside"), "not on main")]
    shown = f"The newest {len(commits):,} of {total:,}. " if total > len(commits) else ""
    return [
        tag(
            "div.timeline",
            [(tag("span.writer", name), tag("div.lane", dots)) for name, dots in lanes.items()],
            tag("span"),
            tag("div.axis", tag("span", _time(first) if last > first else ""), tag("span", _time(last))),
        ),
        tag("p.legend", legend, tag("span.quiet", f"{shown}A larger dot has more rows. Point at one for its run.")),
        _runs(commits[:_LISTED_RUNS]),
    ]


def _runs(commits: Sequence[Commit]) -> Html:
    rows = (
        (
            tag("span.whole", _time(commit.committed_at)),
            tag("code", commit.run_id or "unknown"),
            tag("span.whole", tag(f"i.dot{_operation_class(commit.operation)}"), commit.operation),
            tag("code.whole", commit.snapshot_id),
            row_changes(vars(commit)),
        )
        for commit in commits
    )
    return _grid(("Latest snapshots", "Run", "Operation", "Snapshot"), ("Rows",), rows)


def _lags(health: Health) -> Html:
    longest = max(lag.seconds_behind for lag in health.consumers) or 1
    rows = (
        (
            lag.consumer,
            lag.target,
            tag(
                "div.lag",
                _track(lag.seconds_behind / longest, ".stale" * lag.stale),
                tag("span.whole", lag_status(lag.snapshots_behind, lag.seconds_behind, lag.stale)),
            ),
            "unknown" if lag.snapshots_behind is None else f"{lag.snapshots_behind:,}",
            "unknown" if lag.snapshots_behind is None else f"{lag.rows_behind:,}",
        )
        for lag in health.consumers
    )
    return _grid(("Consumer", "Into", "Lag"), ("Unread snapshots", "Unread rows"), rows)


def _grid(texts: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[Child]]) -> Html:
    def line(name: str, cells: Sequence[Child]) -> Html:
        return tag("tr", [tag(name + ".number" * (index >= len(texts)), cell) for index, cell in enumerate(cells)])

    table = tag("table", tag("thead", line("th", [*texts, *numbers])), tag("tbody", [line("td", row) for row in rows]))
    return tag("div.scroll", table)


def _operation_class(operation: str) -> str:
    return f".{operation}" if operation in _OPERATIONS else ""


def _rows_touched(commit: Commit) -> int:
    return commit.added_rows + commit.updated_rows + commit.deleted_rows


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"
