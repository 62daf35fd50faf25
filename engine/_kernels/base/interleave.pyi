import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.types import Array
from engine._kernels.base.columns import Column

class Picks:
    def __init__(self, picks: NDArray[np.int64], lengths: NDArray[np.int64], are_checked: bool = False) -> None: ...
    def take(self, type: pa.DataType, columns: list[Column]) -> Array | None: ...
