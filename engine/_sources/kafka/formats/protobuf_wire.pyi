import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

VARINT: int
FIXED64: int
BYTES: int
GROUP: int
FIXED32: int

def split(
    nodes: NDArray[np.int64], links: NDArray[np.int64], root: int, starts: NDArray[np.int64], data: NDArray[np.uint8]
) -> list[tuple[pa.Buffer, pa.Buffer, pa.Buffer]]: ...
