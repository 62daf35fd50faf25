from engine.metrics import *
from engine.metrics import __all__ as __all__
