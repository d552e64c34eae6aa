"""What a table holds after its events are replayed in order. It shares no code with the library."""

import itertools
from operator import itemgetter


def by_key(events):
    ordered = sorted({(event["id"], event["lsn"]): event for event in events}.values(), key=itemgetter("id", "lsn"))
    return (list(_with_values(own)) for _, own in itertools.groupby(ordered, itemgetter("id")))


def _with_values(events):
    """An event that gives no value keeps the row's."""
    value = None
    for event in events:
        value = None if event["op"] == "d" else event.get("value", value)
        yield event | {"value": value}


def latest(events):
    """(id, lsn, value)"""
    return [(e["id"], e["lsn"], e["value"]) for *_, e in by_key(events) if e["op"] != "d"]


def versions(events):
    """(id, lsn, value, valid_from, valid_to). An event with the value of the open version changes nothing."""
    found = []
    for own in by_key(events):
        current = None
        for event in own:
            if current and (event["op"] == "d" or event["value"] != current[2]):
                current[4], current = event["lsn"], None
            if current is None and event["op"] != "d":
                found.append(current := [event["id"], event["lsn"], event["value"], event["lsn"], None])
    return list(map(tuple, found))


def events_of_extracts(extracts, keys):
    """`extracts` has, for each day, the value of each key that was there."""
    return [
        {"id": key, "lsn": day, "value": values.get(key), "op": "u" if key in values else "d"}
        for day, values in extracts.items()
        for key in keys
    ]
