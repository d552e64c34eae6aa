"""An erasure as a host asks for it: of a table, or of a namespace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..api.catalog import Catalog
from ..maintenance.erasure_filter import PrivateFilter
from ..maintenance.erasure_result import ErasureResult
from ..run import Run
from ..spec.expressions import Expression


@dataclass(frozen=True)
class EraseRequest:
    """Either `table` or `namespace` is set. `parameters` are the values of the :names in `where`."""

    table: str | None
    namespace: str | None
    where: str | Expression = field(repr=False)
    parameters: Mapping[str, Any] | None = field(default=None, repr=False)
    force: bool = False

    def carry_out(self, catalog: Catalog, run: Run, dry_run: bool) -> list[ErasureResult]:
        """One result for each table."""
        where = PrivateFilter.of(self.where, self.parameters).expression
        if self.table is not None:
            return [catalog.table(self.table).erase(where, force=self.force, dry_run=dry_run, run=run)]
        return catalog.erase(str(self.namespace), where, force=self.force, dry_run=dry_run, run=run)
