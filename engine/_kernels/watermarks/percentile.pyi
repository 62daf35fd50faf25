from engine._kernels.watermarks.estimator import Estimator

class PercentileGenerator(Estimator):
    def __init__(self, share: float, rows: int) -> None: ...
