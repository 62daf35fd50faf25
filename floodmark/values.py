from engine.values import *
from engine.values import __all__ as __all__
