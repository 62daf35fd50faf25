import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

INTEGER: int
BOOLEAN: int
FIXED: int
BYTES: int
DECIMAL: int
RECORD: int
UNION: int
ARRAY: int
ENCODED: int

def split(
    nodes: NDArray[np.int64], links: NDArray[np.int64], root: int, starts: NDArray[np.int64], data: NDArray[np.uint8]
) -> list[tuple[pa.Buffer, pa.Buffer]]: ...
