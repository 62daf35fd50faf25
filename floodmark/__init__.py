"""The public names of `engine`, under the name of the project."""

from engine import *
from engine import __all__ as __all__
