from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._kernels.base.columns import Column

class Emit(IntEnum):
    FINAL = 0
    UPDATES = 1
    CHANGELOG = 2

class Firing(IntEnum):
    EARLY = 0
    ON_TIME = 1
    LATE = 2

class Role(IntEnum):
    CHANGED = 0
    SHOWN = 1
    REPLACED = 2

_Output: TypeAlias = tuple[int, tuple[pa.Buffer, ...], tuple[pa.Buffer, ...], tuple[list[Any], pa.Buffer, list[Any]]]

class Operator:
    most_effort: int
    peak_windows: int
    peak_bytes: int
    @property
    def spooled(self) -> int: ...
    @property
    def watermark(self) -> int: ...
    @property
    def clock(self) -> int: ...
    @property
    def state_bytes(self) -> int: ...
    @property
    def open_windows(self) -> int: ...
    def oldest_open(self) -> tuple[int, int] | None: ...
    def start_at(self, watermark: int, clock: int) -> None: ...
    def take_output(self) -> _Output: ...
    def take_losses(self) -> tuple[int, int, int, pa.Buffer, pa.Buffer] | None: ...
    def dump(self) -> _Output: ...
    def load(
        self,
        keys: tuple[Column, ...],
        starts: NDArray[np.int64],
        ends: NDArray[np.int64],
        roles: NDArray[np.int64],
        saved: tuple[Any, Any],
        marks: NDArray[np.int64] | None = None,
    ) -> None: ...
