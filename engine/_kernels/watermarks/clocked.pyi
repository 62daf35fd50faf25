from engine._kernels.watermarks.estimator import Estimator

class LagStddevGenerator(Estimator):
    def __init__(self, k: float, over: int) -> None: ...

class ByRateGenerator(Estimator):
    def __init__(self, period: int, most: int, busy: int, quiet: int) -> None: ...
