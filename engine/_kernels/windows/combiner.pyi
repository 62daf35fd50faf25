from collections.abc import Mapping

from engine._kernels.aggregates.groups import Groups
from engine._kernels.windows.grids import Grid

class Combiner:
    def __init__(self, grid: Grid, groups: Groups, lateness: Mapping[str, int], is_final: bool) -> None: ...
