from collections.abc import Sequence

import pyarrow as pa

from engine._arrow.arrays import Int64s
from engine._arrow.types import Array
from engine._kernels.base.columns import Column

def gather_arrays(arrays: Sequence[Array], positions: Int64s) -> list[Array] | None: ...
def gather(array: Array, positions: Int64s) -> Array | None: ...
def gather_columns(
    columns: tuple[Column, ...], types: Sequence[pa.DataType], positions: Int64s
) -> list[Array] | None: ...
def true_positions(conditions: Array) -> Int64s: ...
