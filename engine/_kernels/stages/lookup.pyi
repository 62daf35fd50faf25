import numpy as np
from numpy.typing import NDArray

from engine._arrow.types import Array

class KeyIndex:
    def __init__(self, keys: Array) -> None: ...
    @property
    def repeated(self) -> int: ...
    def find(self, keys: Array) -> tuple[NDArray[np.int32], bool]: ...
