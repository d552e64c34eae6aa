"""The partition of a run, in Airflow 3.2 and later, and the time that it covers."""

from __future__ import annotations

import contextlib
import logging
import re
from datetime import datetime, timedelta
from typing import Any

import pendulum

from ..errors import InvalidArgument
from .compat import CronPartitions, cron_partitions

logger = logging.getLogger("iceberg_orchestrate")

_DAY = r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)"
# The keys that Airflow's timetables and mappers make by default, and the time that each spells.
_KEYS: dict[str, dict[str, int]] = {
    r"(?P<year>\d{4})": {"years": 1},
    r"(?P<year>\d{4})-Q(?P<quarter>[1-4])": {"months": 3},
    r"(?P<year>\d{4})-(?P<month>\d\d)": {"months": 1},
    _DAY + r" \(W\d\d\)": {"weeks": 1},
    _DAY: {"days": 1},
    _DAY + r"T(?P<hour>\d\d)": {"hours": 1},
    _DAY + r"T(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)": {"seconds": 1},
}
_OTHER_WAY = "name the rows with where=, and '{{ dag_run.partition_key }}' among its parameters"


def partition_key(context: Any) -> str | None:
    """Airflow 3.2 has it only on the DAG run."""
    key: str | None = context.get("partition_key") or getattr(context.get("dag_run"), "partition_key", None)
    return key


def has_keyed_events(context: Any) -> bool:
    """Whether the events of this run's outlets carry a partition key. Those start no DAG that is not partitioned."""
    return bool(partition_key(context)) or type(context["dag"].timetable).__name__ == "PartitionedAtRuntime"


def partition_window(context: Any, key: str) -> tuple[datetime, datetime]:
    """Two keys of a DAG never share a moment, since each run deletes what is in its window."""
    if cron := cron_partitions(context["dag"].timetable):
        start = _tick(cron, key, context.get("partition_date"))
        if (local := start.astimezone(cron.timezone).strftime(cron.key_format)) != key:
            logger.warning(
                "This Airflow writes partition keys in UTC, so %r is the run of %s. A DAG that is partitioned on this "
                "one takes the key for a local time, and may replace another day. Use UTC, or Airflow 3.3.",
                key,
                local,
            )
        return start.astimezone(cron.timezone), cron.after(start).astimezone(cron.timezone)
    return _spelled_window(key, context["dag"].timezone)


def _tick(cron: CronPartitions, key: str, known: datetime | None) -> datetime:
    """The moment of the schedule that has this key. Airflow 3.2 writes keys in UTC, and 3.3 in the schedule's zone."""
    guesses = [] if known is None else [known]
    with contextlib.suppress(ValueError):
        written = datetime.strptime(key, cron.key_format)
        guesses += [pendulum.instance(written, tz=zone).in_timezone("UTC") for zone in (cron.timezone, pendulum.UTC)]
    ticks = {tick for guess in guesses for tick in _ticks_around(cron, guess) if cron.key_of(tick) == key}
    if known is not None and known in ticks:
        return known
    if len(ticks) == 1:
        return ticks.pop()
    raise InvalidArgument(
        f"time_column needs the run's partition, and {key!r} is not the key of exactly one run of the DAG's schedule. "
        f"Give a key in the format {cron.key_format!r} that is, choose a key_format that tells the runs apart, or "
        f"{_OTHER_WAY}."
    )


def _ticks_around(cron: CronPartitions, moment: datetime) -> list[datetime]:
    """Forward, as the scheduler goes: where the clocks change, a step back can stand still, or find no run."""
    for _ in range(3):
        moment = earlier if (earlier := cron.before(moment)) < moment else cron.before(moment - timedelta(hours=2))
    ticks = [moment]
    for _ in range(6):
        ticks.append(cron.after(ticks[-1]))
    return ticks[1:]


def _spelled_window(key: str, zone: Any) -> tuple[datetime, datetime]:
    """No more than the key says: midnight may begin a day's partition, or an hour's."""
    for pattern, length in _KEYS.items():
        if not (match := re.fullmatch(pattern, key)):
            continue
        parts: dict[str, Any] = {"month": 1, "day": 1} | {name: int(text) for name, text in match.groupdict().items()}
        if quarter := parts.pop("quarter", None):
            parts["month"] = quarter * 3 - 2
        with contextlib.suppress(ValueError):
            # Both ends go by the clock, so an hour that the clocks repeat is whole, and one that they skip is empty.
            start = pendulum.naive(**parts)
            first, last = (_first_moment(clock, zone) for clock in (start, start.add(**length)))
            if "seconds" in length:
                logger.warning(
                    "The partition key %r does not say how long its partition is, so it stands for one second. "
                    "Give the DAG's timetable a mapper such as StartOfDayMapper.",
                    key,
                )
            return first, last
    raise InvalidArgument(
        f"time_column needs the run's partition to be a time, and its key is {key!r}. Use a mapper such as "
        f"StartOfDayMapper with its default output_format, or {_OTHER_WAY}."
    )


def _first_moment(clock: datetime, zone: Any) -> datetime:
    local = datetime(*clock.timetuple()[:6], tzinfo=zone)
    return datetime.fromtimestamp(local.timestamp(), zone)
