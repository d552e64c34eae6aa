"""Puts known faults back into the library, one at a time, to show that the state machine finds each.

python -m tests.core.put_back [PART_OF_A_NAME...]. It takes minutes, so CI does not run it.
"""

import contextlib
import logging
import sys
import time
from dataclasses import replace
from unittest import mock

from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from iceberg_orchestrate.commit import outcome, publish, replay
from iceberg_orchestrate.consume import consumer
from iceberg_orchestrate.scan.changes import Changes
from iceberg_orchestrate.spec.binding import NEVER, bind
from iceberg_orchestrate.write import unit_of_work
from tests.core.test_state_machine import SETTINGS, Tables

real_filter_of, real_sent, real_restaging = replay._filter_of, outcome.Sent.of, unit_of_work.restaging


def partitions_only(state, staged):
    if real_filter_of(state, staged) == NEVER:
        return NEVER
    return bind(Changes(state, tuple(staged)).partition_filter(), state.metadata.schema)


def restaged_last(*arguments, **options):
    found = real_restaging(*arguments, **options)
    return found and replace(found, before=[*found.before, *found.after], after=[])


def without_receipt(attempt):
    attempt.needs_receipt = False
    return real_sent(attempt)


FAULTS = {
    "a copy on the source is not known for the target's own write": [
        (publish, "origin_of", lambda _, snapshot: str(snapshot.id)),
        (replay.Replayer, "files_added_by", lambda *_: set()),
    ],
    "an overwrite conflicts by its partitions and not its filter": [(replay, "_filter_of", partitions_only)],
    "a deliberate second append is dropped": [
        (publish, "earlier_write", lambda *a, real=publish.earlier_write: real(*a[:-1], "skip"))
    ],
    "an undone run comes back": [(publish, "kept_out", lambda *_: set())],
    "earlier tries reach main's history": [(publish, "_last_tries", lambda *_: {})],
    "a re-run is staged on top of its earlier try": [(unit_of_work, "restaging", lambda *_, **__: None)],
    "a re-run goes after the run's later steps": [(unit_of_work, "restaging", restaged_last)],
    "a moved ref is not recognised after a lost answer": [(outcome.Sent, "of", without_receipt)],
    "a batch splits a transaction": [(consumer, "_whole_commits", lambda *a: ([s] for s in a[-1]))],
}


def is_found(patches):
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        try:
            quick = settings(SETTINGS, max_examples=1000, phases=[Phase.generate], report_multiple_bugs=False)
            run_state_machine_as_test(Tables, settings=quick)
        except Exception as error:
            return f"{type(error).__name__}: {error}".splitlines()[0][:100]
    return None


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    missed = 0
    for name, patches in FAULTS.items():
        if len(sys.argv) == 1 or any(part in name for part in sys.argv[1:]):
            started, found = time.monotonic(), is_found(patches)
            print(f"{name}: {found or 'MISSED'}, in {time.monotonic() - started:.0f} s", flush=True)
            missed += not found
    sys.exit(missed)
