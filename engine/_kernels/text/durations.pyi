import numpy as np
from numpy.typing import NDArray

def parse_durations(
    offsets: NDArray[np.int32] | NDArray[np.int64], text: NDArray[np.uint8]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]: ...
