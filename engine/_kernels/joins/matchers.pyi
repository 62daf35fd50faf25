import numpy as np
from numpy.typing import NDArray

from engine._kernels.base.columns import Column
from engine._kernels.joins.held import Held

def find_late(
    times: NDArray[np.int64], steps: NDArray[np.int64], watermark: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
def without_late(positions: NDArray[np.int32], late: NDArray[np.int64]) -> NDArray[np.int32]: ...

class Matcher:
    @property
    def left(self) -> Held: ...
    @property
    def right(self) -> Held: ...
    def add(
        self,
        side: int,
        keys: tuple[Column, ...],
        times: NDArray[np.int64],
        included: NDArray[np.int32] | None = None,
        matched: NDArray[np.int64] | None = None,
    ) -> None: ...
    def add_some(
        self,
        side: int,
        keys: tuple[Column, ...],
        times: NDArray[np.int64],
        positions: NDArray[np.int32],
        times_by_position: bool,
    ) -> None: ...
    def advance(self, left: int, right: int) -> None: ...
    def take(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
    def take_unmatched(self) -> tuple[int, int]: ...
    def release(self, side: int, spare: int) -> bool: ...
    def sweep(self, side: int, spare: int) -> NDArray[np.int32]: ...
