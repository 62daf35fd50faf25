from engine._kernels.assign import Grid
from engine._kernels.groups import Groups
from engine._kernels.operator import Emit, Operator

class PaneOperator(Operator):
    def __init__(self, grid: Grid, groups: Groups, key_width: int, mode: Emit, lateness: int, early: int) -> None: ...
