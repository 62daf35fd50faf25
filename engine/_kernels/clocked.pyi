from engine._kernels.estimator import Estimator

class LagStddev(Estimator):
    def __init__(self, k: float, over: int) -> None: ...

class ByRate(Estimator):
    def __init__(self, period: int, most: int, busy: int, quiet: int) -> None: ...
