from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine._arrow.types import Array
from engine._kernels.windows.grids import Grid

def lowered(steps: NDArray[np.int64], delay: int) -> NDArray[np.int64]: ...
def step_at(before: NDArray[np.int64], steps: NDArray[np.int64], rows: NDArray[np.int64]) -> NDArray[np.int64]: ...
def saving_delays(
    deadlines: NDArray[np.int64], steps: NDArray[np.int64], watermark: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
def thin(
    grid: Grid,
    edges: tuple[NDArray[np.int64], ...] | None,
    times: NDArray[np.int64],
    keys: Sequence[Array],
    ceilings: NDArray[np.int64],
    stride: int,
) -> tuple[NDArray[np.int32], NDArray[np.int64]] | None: ...
def fingerprints(keys: Sequence[Array], total: int) -> NDArray[np.int64]: ...
