from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine._kernels.base.columns import Column
from engine._kernels.windows.operator import Emit

class Filler:
    def __init__(
        self,
        sizes: Sequence[int],
        mode: Emit,
        span: int,
        lateness: Mapping[str, int],
        windows_after: Callable[[int], tuple[NDArray[np.int64], NDArray[np.int64]]],
        watermark: int,
        most_effort: int,
    ) -> None: ...
    @property
    def state_bytes(self) -> int: ...
    def follow(
        self, keys: tuple[Column, ...] | None, results: NDArray[np.int64], steps: NDArray[np.int64], row: int, step: int
    ) -> tuple[int, int]: ...
    def take(self) -> tuple[list[Any], NDArray[np.int64]]: ...
    def dump(self) -> tuple[list[Any], list[NDArray[np.int64]]]: ...
    def load(self, keys: tuple[Column, ...], kinds: NDArray[np.int64], times: NDArray[np.int64]) -> None: ...
