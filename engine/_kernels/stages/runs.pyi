import numpy as np
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s

def sorted_run(times: Int64s, positions: NDArray[np.int32] | None) -> tuple[Int64s, Int64s | None]: ...

class Merge:
    def __init__(self, runs: list[tuple[Int64s, Int64s | int]]) -> None: ...
    def take(self, most: int, long_stretch: int) -> tuple[Int64s, bool, bool]: ...
