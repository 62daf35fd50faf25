from engine._kernels.aggregates.orders import Ordering
from engine._kernels.rolling.frames import Aggregator, FrameLane

class Quantiles(Aggregator):
    def __init__(self, lane: FrameLane, share: float, is_exact: bool) -> None: ...

class TopValues(Aggregator):
    def __init__(self, lane: FrameLane, by: FrameLane, ordering: Ordering, n: int) -> None: ...
