from engine.testing import *
from engine.testing import __all__ as __all__
