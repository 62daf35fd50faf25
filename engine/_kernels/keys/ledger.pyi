from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine._arrow.types import Array

def number_rows(columns: Sequence[Array]) -> NDArray[np.int32]: ...
