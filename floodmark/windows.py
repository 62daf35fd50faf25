from engine.windows import *
from engine.windows import __all__ as __all__
