import numpy as np
from numpy.typing import NDArray

def below_later(times: NDArray[np.int64], lowest_after: int) -> NDArray[np.int64]: ...
