"""A decimal with more digits than its type allows is refused, wherever in a column it lies."""

from decimal import Decimal

import pyarrow as pa
import pytest

from iceberg_orchestrate import IcebergError
from tests.support import pyiceberg_rows

KIND = pa.decimal128(5, 2)


def unchecked(numbers):
    """Arrow does not compare a buffer's values with their type's precision."""
    data = b"".join(number.to_bytes(16, "little", signed=True) for number in numbers)
    return pa.table({"d": pa.Array.from_buffers(KIND, len(numbers), [None, pa.py_buffer(data)])})


@pytest.mark.parametrize("number", [100_000, -100_000, 2**63, 2**64, 2**64 - 1, -(2**64), 2**64 + 5, -(2**64) + 5])
def test_too_many_digits(catalog, number):
    table = catalog.create_table("db.t", pa.schema([("d", KIND)]))
    data = unchecked([*[7] * 40_000, number, 99_999, -99_999])
    with pytest.raises(IcebergError, match="too many digits"):
        table.append(data.slice(1))
    table.append(data.slice(40_001))
    assert pyiceberg_rows(table)["d"].to_pylist() == [Decimal("999.99"), Decimal("-999.99")]
