"""How the output of a consumer's batches is written, so that no row of it is there twice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..consume.consumer import Batch
from ..errors import InvalidArgument
from ..spec.expressions import all_of
from ..spec.filter_parser import as_expression
from .writing import Destination


def default_mode(reads: Sequence[str]) -> str:
    """`reads` has what each of the step's consumers reads."""
    return "overwrite" if "partitions" in reads else "append"


def destination_for(to: Destination, reads: Sequence[str], batches: Sequence[Batch]) -> Destination:
    if "partitions" in reads and len(reads) > 1:
        raise InvalidArgument("An input that reads 'partitions' must be the step's only incremental input.")
    if "partitions" in reads and to.mode == "append":
        raise InvalidArgument("Appending whole partitions again would double their rows. Leave the write mode out.")
    if any(batch.advance.restarts for batch in batches):
        return replace(to, mode="overwrite", on=())
    if "partitions" in reads and to.mode == "overwrite" and batches:
        return replace(to, where=all_of([as_expression(to.where), batches[0].where]))
    return to
