from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine._kernels.base.columns import Column
from engine._kernels.windows.grids import Grid

class Verdict(IntEnum):
    ON_TIME = 0
    IN_DOUBT = 1
    LATE = 2

class Remembered:
    duplicates: int
    def __init__(
        self,
        key_sizes: Sequence[int],
        value_sizes: Sequence[int],
        grid: Grid | None,
        least_gap: int,
        lateness: Mapping[str, int],
        span: int,
        watermark: int,
    ) -> None: ...
    @property
    def state_bytes(self) -> int: ...
    @property
    def in_doubt(self) -> bool: ...
    @property
    def forgotten_until(self) -> int: ...
    def sift(
        self,
        columns: tuple[Column, ...],
        times: Column,
        edges: object,
        positions: NDArray[np.int32] | None,
        steps: NDArray[np.int64],
        first: int,
        marks: NDArray[np.int64] | None,
        verdicts: NDArray[np.uint8] | None = None,
    ) -> tuple[NDArray[np.int32], int]: ...
    def settle(self, columns: tuple[Column, ...], times: Column, late: NDArray[np.int64]) -> None: ...
    def advance(self, watermark: int) -> None: ...
    def dump(self) -> tuple[list[Any], NDArray[np.int64]]: ...
    def load(self, columns: tuple[Column, ...], times: NDArray[np.int64]) -> None: ...
