from engine._arrow.arrays import Int64s
from engine._arrow.types import Array

def gather(array: Array, positions: Int64s) -> Array | None: ...
