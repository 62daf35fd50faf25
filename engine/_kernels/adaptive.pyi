from engine._kernels.estimator import Estimator

class Adaptive(Estimator):
    def __init__(self, loss: float) -> None: ...
