"""One table that a step writes, as its host declares it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import pyarrow as pa

from ..api.catalog import Catalog
from ..api.transaction import Audit
from ..catalog.base import Handle
from ..errors import NoSuchTable, require_choice
from ..run import ON_RERUN, Run
from ..spec.declared import key_names
from ..spec.expressions import TRUE, Expression, all_of
from ..spec.filter_parser import as_expression
from ..spec.metadata import MAIN
from ..storage.state import TableState
from ..write.new_rows import Conversion
from .actions import Action, Append, Merge
from .hints import ColumnHint
from .slices import Slice, slices_filter


@dataclass(frozen=True, kw_only=True)
class Definition:
    """What the table should be like. It shapes a new table; one that exists is compared with it."""

    schema: pa.Schema | None = None  # every column
    hints: Sequence[ColumnHint] = ()  # for some columns, where the data gives the rest
    partition_by: Sequence[str] | None = None  # with None, the slices suggest one
    sort_by: Sequence[str] = ()
    properties: Mapping[str, Any] = field(default_factory=dict)
    format_version: int = 2
    alters: bool = False  # a table that differs is changed, but for its partitioning
    repartitions: bool = False

    @property
    def keys(self) -> list[str]:
        return [hint.name for hint in self.hints if hint.is_key] if self.schema is None else key_names(self.schema)


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """What the host knows of the table's other writers."""

    is_exclusive: bool = False  # it has none
    writers: Mapping[str, bool] = field(default_factory=dict)  # the steps that may be, and whether on purpose
    sources: Collection[str] = ()  # the inputs of this step that are in the table, by accident
    siblings: str | None = None  # for one instance of a mapped step: how the names of them all begin


@dataclass(frozen=True, eq=False)
class Output:
    catalog: Catalog
    table: str
    _: KW_ONLY
    action: Action | None = None  # as declared
    default_action: Action = field(default_factory=Append)  # for a step that keeps no position
    branch: str = MAIN
    run: Run | None = None
    audit: Audit = None
    # The rows that the run owns. An overwrite replaces exactly them, and every action refuses rows outside them.
    where: str | Expression | None = None
    slices: Sequence[Slice] = ()
    on_rerun: str = "skip"
    evolve_schema: bool = False
    replace_schema: bool = False
    timezone: str | None = None
    definition: Definition = field(default_factory=Definition)
    sharing: Sharing = field(default_factory=Sharing)
    is_draft: bool = False  # from a branch deployment, which must leave production as it is
    protects_schema: bool = False  # such a draft may not even add a column

    def __post_init__(self) -> None:
        require_choice("value for on_rerun", self.on_rerun, ON_RERUN)

    @property
    def handle(self) -> Handle:
        return self.catalog.table(self.table)._writable

    @property
    def address(self) -> tuple[str, str]:
        return self.catalog.name, self.handle.name

    @property
    def chosen(self) -> Action:
        """A merge without a key of its own takes the declared one, which the table may not have yet."""
        action = self.action or self.default_action
        if isinstance(action, Merge) and not action.rules.on:
            return replace(action, rules=replace(action.rules, on=tuple(self.definition.keys)))
        return action

    @property
    def owns_all(self) -> bool:
        return not self.slices and (self.where is None or self.where is TRUE)

    @property
    def conversion(self) -> Conversion:
        return Conversion(self.evolve_schema, self.timezone)

    def load(self) -> TableState | None:
        try:
            return self.handle.load()
        except NoSuchTable:
            return None

    def owned_rows(self, schema: pa.Schema) -> Expression:
        parts = [slices_filter(self.slices, schema)] if self.slices else []
        parts += [] if self.where is None or self.where is TRUE else [as_expression(self.where)]
        return all_of(parts) if parts else TRUE
