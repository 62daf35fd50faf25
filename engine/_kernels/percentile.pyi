from engine._kernels.estimator import Estimator

class Percentile(Estimator):
    def __init__(self, share: float, rows: int) -> None: ...
