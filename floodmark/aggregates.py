from engine.aggregates import *
from engine.aggregates import __all__ as __all__
