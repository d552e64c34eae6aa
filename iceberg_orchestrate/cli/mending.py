"""The command line that mends a finding, ready to paste into a shell."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from ..maintenance.policy import MaintenancePolicy
from ..storage.redaction import redact, secrets_in
from .options import Session, is_location
from .terminal import printable

if TYPE_CHECKING:
    from ..maintenance.health import Finding, Health

_POLICY_FLAGS = ("older_than", "retain_last", "min_input_files", "target_file_size_bytes", "strategy", "sort_by")
_SUBJECT_FLAGS = {"release_lease": ("consumers", "--release"), "drop_branch": ("drop", "--branch")}


@dataclass(frozen=True)
class Commands:
    """Commands for the catalog that `health` looked at. There are none for a path, which no command changes."""

    catalog_flags: tuple[str, ...] | None

    @staticmethod
    def of(session: Session, target: str | None) -> Commands:
        """A secret among the catalog's properties becomes ***, since the page is passed around."""
        flags = ["--catalog", session.catalog_name] if session.catalog_name else []
        for key, value in session.properties.items():
            flags += ["-p", f"{key}={'***' if secrets_in({key: 'any value'}) else redact(value, {})}"]
        return Commands(None if target and is_location(target) else tuple(flags))

    def mending(self, table: str, finding: Finding) -> str | None:
        """None if no command mends it. Then its message says what does."""
        if finding.subject:
            command, flag = _SUBJECT_FLAGS[finding.action]
            return self._line(command, table, flag, finding.subject)
        return self._line("maintain", table, *_policy_flags(finding.policy)) if finding.policy else None

    def grouped(self, health: Health) -> dict[str | None, list[Finding]]:
        """The findings by their command, since one `maintain` mends several."""
        groups: dict[str | None, list[Finding]] = {}
        for finding in health.findings:
            groups.setdefault(self.mending(health.table, finding), []).append(finding)
        return groups

    def dropping(self, table: str, branch: str) -> str | None:
        """The command that drops a branch."""
        return self._line("drop", table, "--branch", branch)

    def _line(self, command: str, table: str, *flags: str) -> str | None:
        if self.catalog_flags is None:
            return None
        flags += self.catalog_flags
        words = [*flags, "--", table] if table.startswith("-") else [table, *flags]
        return " ".join(map(_quoted, ["iceberg-orchestrate", command, *words]))


def _policy_flags(policy: MaintenancePolicy) -> Iterator[str]:
    for name in _POLICY_FLAGS:
        value, flag = getattr(policy, name), "--" + name.replace("_", "-")
        if isinstance(value, tuple):  # a comma outside parentheses would split a column's name
            for term in value:
                yield from (flag, f'"{term}"' if "," in term and "(" not in term else term)
        elif value != getattr(MaintenancePolicy, name):
            yield from (flag, _age(value) if isinstance(value, timedelta) else str(value))


def _age(age: timedelta) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)):
        if not age % timedelta(seconds=length):
            return f"{age // timedelta(seconds=length)}{unit}" if age else "0"
    return f"{age.total_seconds():f}s"


def _quoted(word: str) -> str:
    """A character that cannot be shown is spelt in $'...', which bash and zsh turn back into it."""
    if printable(word) == word:
        return shlex.quote(word)
    spelt = (
        char
        if printable(char) == char and char not in "\\'!"
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in word
    )
    return f"$'{''.join(spelt)}'"
