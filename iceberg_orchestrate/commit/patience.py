"""How long a commit keeps trying: the table's `commit.retry.*` and `commit.status-check.*` properties."""

from __future__ import annotations

import random
import time

from ..spec.metadata import TableMetadata

_BURST = 8
# A catalog may answer "conflict" while a rival's commit is under way, or while it sorts out its own database.
_REFUSALS_IN_A_ROW = 5
_FIRST_REFUSAL_WAIT = 0.1


class Patience:
    """With no count set, a writer that loses races keeps trying until the deadline."""

    def __init__(self, metadata: TableMetadata) -> None:
        self._retries = metadata.number("commit.retry.num-retries", 1 << 62)
        self._least = metadata.number("commit.retry.min-wait-ms", 10) / 1000
        self._most = metadata.number("commit.retry.max-wait-ms", 2000) / 1000
        self._deadline = time.monotonic() + metadata.number("commit.retry.total-timeout-ms", 1_800_000) / 1000
        self.status_checks = metadata.number("commit.status-check.num-retries", 3)
        self._status_least = metadata.number("commit.status-check.min-wait-ms", 250) / 1000
        self._status_most = metadata.number("commit.status-check.max-wait-ms", 60_000) / 1000
        self._status_left = metadata.number("commit.status-check.total-timeout-ms", 1_800_000) / 1000

    def allows(self, failures: int) -> bool:
        return failures <= self._retries and time.monotonic() < self._deadline

    def allows_doubt(self, checks: int) -> bool:
        return checks <= self.status_checks and self._status_left > 0

    def allows_refusals(self, in_a_row: int) -> bool:
        return in_a_row < _REFUSALS_IN_A_ROW

    def back_off(self, failures: int, catches_up: bool) -> None:
        """An attempt that has to read what arrived during a wait is slow, and loses to a steady writer every time.

        The one right after it has little left to read. So such attempts go in bursts, with a wait between those.
        """
        failures, within_burst = divmod(failures, _BURST) if catches_up else (failures, 0)
        if within_burst:
            return
        ceiling = min(self._most, self._least * 2 ** min(failures, 20))
        # The system's generator: forked workers, and programs that seed `random`, must not wait in step.
        wait = random.SystemRandom().uniform(min(self._least, ceiling), ceiling)
        time.sleep(max(0.0, min(wait, self._deadline - time.monotonic())))

    def await_change_of_mind(self, refusals: int) -> None:
        time.sleep(min(self._most, max(self._least, _FIRST_REFUSAL_WAIT * 2 ** (refusals - 1))))

    def await_status(self, checks: int) -> None:
        wait = max(0.0, min(self._status_least * 2 ** min(checks, 20), self._status_most, self._status_left))
        self._status_left -= wait
        time.sleep(wait)
