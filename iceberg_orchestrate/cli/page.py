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
from ..maintenance.branches import BranchStatus
from ..maintenance.health import Health
from ..maintenance.policy import MaintenancePolicy
from ..maintenance.results import human_bytes
from ..version import __version__
from .markup import Child, Html, tag
from .mending import Commands
from .phrases import BRANCH_KINDS, counted, lag_status, row_changes, span, worst_lag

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
    """What the page shows of one table."""

    health: Health
    files_by_size: Counter[int]  # by the index of the first limit that a data file is under
    commits: list[Commit]  # newest first


def survey(table: Table, policy: MaintenancePolicy) -> Survey:
    """Reads metadata only."""
    limits = list(_SIZE_LIMITS.values())
    sizes = Counter(bisect.bisect_right(limits, task.size_bytes) for task in table.scan().plan_files())
    return Survey(table.health(policy), sizes, overview.history(table)[:_MAX_DOTS])


def render(title: str, surveys: Sequence[Survey], failures: Mapping[str, str], commands: Commands) -> str:
    """The whole page. `failures` has the cause for each table that could not be read."""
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
        [_section(index, found, commands) for index, found in enumerate(ordered)],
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
            [_status(health), _remarks(health)],
            f"{health.figures.records:,}",
            human_bytes(health.figures.size_bytes),
            f"{health.figures.data_files:,}",
            f"{health.compactable_files:,}",
            f"{health.figures.snapshots:,}",
            human_bytes(health.reclaimable_bytes),
        )
        for index, health in enumerate(healths)
    )
    return _grid(
        ("Table", "Status"), ("Records", "Size", "Data files", "To compact", "Snapshots", "To free"), rows, ".summary"
    )


def _remarks(health: Health) -> list[Html]:
    """What a table's row says beside its status, even if that is healthy."""
    lag, left = worst_lag(health.consumers), sum(map(_is_left_over, health.branches))
    tone = ".failed" if any(lag.stale for lag in health.consumers) else ".warn"
    remarks = [tag(f"p.remark{tone}", f"Consumer {lag}")] if lag else []
    return remarks + ([tag("p.remark.warn", f"{left:,} left-over branch{'es' * (left > 1)}")] if left else [])


def _is_left_over(branch: BranchStatus) -> bool:
    return branch.stale or branch.kind in BRANCH_KINDS


def _section(index: int, found: Survey, commands: Commands) -> Html:
    health, figures = found.health, found.health.figures
    facts = [counted(figures.records, "record"), human_bytes(figures.size_bytes)]
    facts += [counted(figures.data_files, "data file"), counted(figures.snapshots, "snapshot")]
    facts += [counted(figures.delete_files, "delete file")] if figures.delete_files else []
    title = tag("div.title", tag("h2", health.table), _status(health))
    findings = [
        tag("div.finding", [tag("p", finding.message) for finding in group], _command(command))
        for command, group in commands.grouped(health).items()
    ]
    if health.ignored_properties:
        findings.append(tag("p.quiet", f"Properties that are ignored here: {', '.join(health.ignored_properties)}."))
    if not found.commits:
        never = tag("p.quiet", "The table has never been written.")
        return tag("section", title, never, findings, id=f"table-{index}")
    return tag(
        "section",
        title,
        tag("p.quiet", " · ".join(facts)),
        findings,
        tag(
            "div.panels",
            _panel("Data files by size", _histogram(found.files_by_size)),
            _panel("What maintenance would free", _savings(health)),
        ),
        _panel("Snapshots over time, by writer and run", _timeline(found.commits, figures.snapshots)),
        _panel("Consumer lag", _lags(health)) if health.consumers else None,
        _panel("Branches beside main", _branches(health, commands)) if health.branches else None,
        id=f"table-{index}",
    )


def _command(line: str | None) -> Html | None:
    """Each word is a box, so that a line does not break inside a flag."""
    words = [(" " if index else None, tag("span", word)) for index, word in enumerate((line or "").split(" "))]
    return tag("pre.command", words) if line else None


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


def _savings(health: Health) -> Child:
    figures, freed, meters = health.figures, health.reclaimable_bytes, []
    if health.reclaimable_files:  # no size is recorded for a manifest list
        amount = f"{human_bytes(freed) if freed else 'Metadata'} in {counted(health.reclaimable_files, 'file')}"
        meters.append(_meter(amount, "that expiry would delete now", freed / (figures.size_bytes + freed or 1)))
    for part, whole, noun, meaning in (
        (health.expirable_snapshots, figures.snapshots, "snapshot", "past retention"),
        (health.compactable_files, figures.data_files, "data file", "that compaction would rewrite"),
    ):
        meters += [_meter(f"{part:,} of {counted(whole, noun)}", meaning, part / (whole or 1))] if part else []
    return meters or tag("p.quiet", "There is nothing to expire or compact.")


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
        facts += [] if commit.on_main else [_off_main(commit)]
        return tag(_dot(commit), style=f"left:{across:.2%};--size:{size:.0f}px", title=" · ".join(facts))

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
            tag("span.whole", tag(_dot(commit)), commit.operation),
            [
                tag("code.whole", commit.snapshot_id),
                None if commit.on_main else tag("p.remark.warn", _off_main(commit)),
            ],
            row_changes(vars(commit)),
        )
        for commit in commits
    )
    return _grid(("Latest snapshots", "Run", "Operation", "Snapshot"), ("Rows",), rows)


def _off_main(commit: Commit) -> str:
    return f"not on main{': ' if commit.refs else ''}{', '.join(commit.refs)}"


def _branches(health: Health, commands: Commands) -> Child:
    rows = (
        (
            tag("code", branch.name),
            [
                tag("span.badge.warn", "Left over") if _is_left_over(branch) else "Kept",
                tag("p.remark", BRANCH_KINDS[branch.kind]) if branch.kind in BRANCH_KINDS else None,
            ],
            tag("code.whole", str(branch.snapshot_id)),
            span(branch.seconds_idle),
        )
        for branch in health.branches
    )
    # A stale branch has its command in its finding.
    recent = [branch.name for branch in health.branches if _is_left_over(branch) and not branch.stale]
    lines = list(filter(None, (_command(commands.dropping(health.table, name)) for name in recent)))
    advice = tag("p.quiet.advice", "Once its write has ended and nobody needs its rows, drop a left-over branch:")
    return [_grid(("Branch", "Status", "Snapshot"), ("Idle for",), rows), [advice, lines] if lines else None]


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


def _grid(texts: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[Child]], kind: str = "") -> Html:
    """Each cell has its heading as a label, for narrow screens, where a row becomes a card."""
    columns = [*((heading, "") for heading in texts), *((heading, ".number") for heading in numbers)]

    def line(cells: Sequence[Child]) -> Html:
        pairs = zip(columns, cells, strict=True)
        return tag("tr", [tag(f"td{style}", tag("div", cell), **{"data-label": text}) for (text, style), cell in pairs])

    head = tag("thead", tag("tr", [tag(f"th{style}", text) for text, style in columns]))
    return tag("div.scroll", tag(f"table{kind}", head, tag("tbody", map(line, rows))))


def _dot(commit: Commit) -> str:
    return "i.dot" + f".{commit.operation}" * (commit.operation in _OPERATIONS) + ".aside" * (not commit.on_main)


def _rows_touched(commit: Commit) -> int:
    return commit.added_rows + commit.updated_rows + commit.deleted_rows


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"
