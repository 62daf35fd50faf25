import numpy as np
from numpy.typing import NDArray

from engine._kernels.watermarks.generators import Generator

class Tap(Generator):
    def __init__(self, inner: Generator) -> None: ...
    def expect(self, rows: int) -> tuple[NDArray[np.uint32], NDArray[np.int64], NDArray[np.int64]]: ...
