from engine.sinks import *
from engine.sinks import __all__ as __all__
