from collections.abc import Mapping

from engine._kernels.aggregates.groups import Groups
from engine._kernels.windows.grids import Grid
from engine._kernels.windows.operator import Emit, Operator

class ByKeyOperator(Operator):
    def __init__(
        self,
        grid: Grid | None,
        gap: int,
        within: int,
        groups: Groups,
        key_width: int,
        mode: Emit,
        lateness: Mapping[str, int],
        early: int,
    ) -> None: ...
