"""The public names of `engine`, under the name of the project."""

from engine import *
from engine import __all__ as __all__
from engine import __version__ as __version__
