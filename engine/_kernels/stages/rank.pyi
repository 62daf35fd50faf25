import numpy as np
from numpy.typing import NDArray

from engine._arrow.types import Array

def contenders(
    numbers: Array, groups: NDArray[np.int32] | None, group_count: int, n: int, highest: bool
) -> NDArray[np.int64]: ...
