from engine._kernels.watermarks.estimator import Estimator

class AdaptiveGenerator(Estimator):
    def __init__(self, loss: float) -> None: ...
