from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

ABSENT: int
TEXT: int
ESCAPED_TEXT: int
INTEGER: int
FRACTION: int
BOOLEAN: int
CONTAINER: int
MAX_DEPTH: int

def find_fields(
    text: NDArray[np.uint8], paths: Sequence[tuple[bytes, ...]], one_row_a_line: bool
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]: ...
def gather_fields(
    text: NDArray[np.uint8], fields: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.uint8]]: ...

class TextValues:
    is_good: NDArray[np.uint8]
    is_array: NDArray[np.uint8]
    row_ends: NDArray[np.int64]
    def __init__(
        self, offsets: NDArray[np.int64], data: NDArray[np.uint8], valid: NDArray[np.uint8], path: bytes | None
    ) -> None: ...
    def take(self) -> tuple[pa.Buffer, pa.Buffer, pa.Buffer]: ...
