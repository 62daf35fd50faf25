from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class Interleaver:
    def __init__(self, first_times: Sequence[int], slack: int) -> None: ...
    def load(self, file: int, times: NDArray[np.int64]) -> None: ...
    def take(
        self, files: NDArray[np.int32], ranks: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> tuple[int, int | None]: ...
