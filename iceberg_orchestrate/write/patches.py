"""An upsert's data: its rows, and which values they do not give. Those keep what the table has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ..spec.types import Schema
from .sources import tables_of


@dataclass(frozen=True)
class Patch:
    """A column or a struct's field that `rows` lacks is given by no row.

    `absent` has, for the path of one that `rows` does have, the rows that do not give it. Their value is null.
    """

    rows: pa.Table
    absent: Mapping[tuple[str, ...], npt.NDArray[np.bool_]] = field(default_factory=dict)


def patches_of(data: Any, schema: Schema | None = None) -> Iterator[Patch]:
    return (Patch(rows) for rows in tables_of(data, schema))
