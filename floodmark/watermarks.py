from engine.watermarks import *
from engine.watermarks import __all__ as __all__
