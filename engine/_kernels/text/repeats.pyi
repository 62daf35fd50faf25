import numpy as np
from numpy.typing import NDArray

def choose_passes(
    times: NDArray[np.int64],
    shifts: NDArray[np.int64],
    changes: NDArray[np.int64],
    partitions: NDArray[np.int32],
    states: NDArray[np.int64],
) -> None: ...
