from collections.abc import Sequence

import pyarrow as pa

from engine._arrow.types import Array

class Column:
    def __init__(self, array: Array) -> None: ...

class ColumnPicker:
    def __init__(self, schema: pa.Schema, positions: Sequence[int]) -> None: ...
    def pick(self, batch: pa.RecordBatch) -> tuple[Column, ...]: ...
