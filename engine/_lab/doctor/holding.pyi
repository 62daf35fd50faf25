import numpy as np
from numpy.typing import NDArray

from engine._kernels.watermarks.generators import Generator

class StallTracker:
    rows: int
    clock: int
    def __init__(self, generator: Generator, idle_after: int, declared: int) -> None: ...
    def follow(
        self,
        numbers: NDArray[np.uint32],
        clocks: NDArray[np.int64],
        proposals: NDArray[np.int64],
        steps: NDArray[np.int64],
        partitions: int,
        stride: int,
        charted: int,
    ) -> tuple[NDArray[np.int64], NDArray[np.void], NDArray[np.int64]]: ...
    def retire(self, number: int) -> None: ...
    def finish(self) -> tuple[NDArray[np.void], NDArray[np.void], NDArray[np.void]]: ...
