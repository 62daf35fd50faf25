import numpy as np
from numpy.typing import NDArray

def new_histogram() -> NDArray[np.int64]: ...
def add_to_histogram(histogram: NDArray[np.int64], values: NDArray[np.int64]) -> None: ...
def quantile(histogram: NDArray[np.int64], share: float) -> int: ...

class Disorder:
    lags: NDArray[np.int64]
    delays: NDArray[np.int64]
    def __init__(self, jump: int, tolerance: int) -> None: ...
    def follow(
        self,
        numbers: NDArray[np.uint32],
        clocks: NDArray[np.int64],
        times: NDArray[np.int64],
        arrivals: NDArray[np.int64] | None,
        first_row: int,
        rows: NDArray[np.int64] | None,
        partitions: int,
        max_hash: int,
    ) -> tuple[int, int, NDArray[np.int64], NDArray[np.void]]: ...
    def finish(self) -> tuple[NDArray[np.void], NDArray[np.float64]]: ...
