from collections.abc import Callable
from typing import Any

import pyarrow as pa

from engine._arrow.types import Array
from engine._kernels.keys.interning import Interner
from engine._kernels.parquet.footer import ColumnChunk

class ColumnReader:
    def __init__(self, physical_type: int, nullable: bool, type: pa.DataType) -> None: ...
    def begin(
        self,
        file: object,
        descriptor: int,
        least_read: int,
        chunk: ColumnChunk,
        decompress: Callable[[Any, int], Any] | None,
    ) -> None: ...
    def dictionary_lengths(self) -> tuple[float, int]: ...
    def start_array(self, capacity: int, interner: Interner | None = None) -> None: ...
    def read(self, rows: int) -> None: ...
    def take(self, rows: int) -> Array: ...
