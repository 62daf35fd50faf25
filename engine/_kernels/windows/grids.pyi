import numpy as np
from numpy.typing import NDArray

class Grid:
    def last_ends(
        self,
        times: NDArray[np.int64],
        ends: NDArray[np.int64],
        edges: tuple[NDArray[np.int64], ...] | None,
        plus: int,
    ) -> None: ...
    def first_ends(self, times: NDArray[np.int64], ends: NDArray[np.int64], edges: object) -> None: ...
    def windows_of(
        self, times: NDArray[np.int64], positions: NDArray[np.int32], edges: tuple[NDArray[np.int64], ...] | None
    ) -> tuple[NDArray[np.int32], NDArray[np.int64], int]: ...
    def bind(self, edges: tuple[NDArray[np.int64], ...]) -> int: ...

class SlidingGrid(Grid):
    def __init__(self, size: int, slide: int, offset: int) -> None: ...

class CumulativeGrid(Grid):
    def __init__(self, size: int, step: int, offset: int) -> None: ...

class ListedGrid(Grid): ...

class LocalCumulativeGrid(Grid):
    def __init__(self, size: int, step: int, second: int) -> None: ...
