"""Keeps the sketches of `approx_distinct` valid after a column of whole numbers has become floats, decimals or text.

A sketch holds hashes, which cannot be converted. So the rows are converted instead: a value that is a whole number is
hashed as the eight bytes of its integer, as it was before, and any other value is hashed as its text.
"""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.rows import plain
from engine._arrow.types import INT64, Array, is_text
from engine._kernels.aggregates.groups import ReadAs
from engine._plan.stores import LanePlan

_INTEGER = "^(0|-?[1-9][0-9]{0,18})$"
_EXACT = pa.decimal128(20, 0)


def lane_of_widened(column: str) -> LanePlan:
    """Return the lane that reads such a column for its sketch."""
    return LanePlan(f"hashed({column})", (column,), ReadAs.IDENTITIES, _as_hashed_bytes)


def _as_hashed_bytes(column: Array, times: Array) -> Array:
    values: Any = plain(column)
    if is_text(values.type):
        numbers: Any = pc.if_else(pc.match_substring_regex(values, _INTEGER), values, None).cast(_EXACT)
    else:
        numbers = values
    integers = numbers.cast(INT64, safe=False)
    back = integers.cast(_EXACT) if pa.types.is_decimal(numbers.type) else integers.cast(numbers.type, safe=False)
    whole = pc.if_else(pc.equal(back, numbers), integers, None).view(pa.binary(8)).cast(pa.large_binary())
    return pc.coalesce(whole, values.cast(pa.large_string()).cast(pa.large_binary()))  # type: ignore[no-any-return]
