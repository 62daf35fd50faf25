import numpy as np
from numpy.typing import NDArray

def interleave(
    times: list[NDArray[np.int64] | None], cursors: NDArray[np.int64], current: int, slack: int, most: int
) -> tuple[NDArray[np.intp], NDArray[np.int64], int]: ...
