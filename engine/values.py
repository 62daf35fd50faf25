"""The classes that public objects hold and that public errors may have. A program never needs to create them.

Pickles refer to them by these names. If one is renamed, import it here under the name that it had.
"""

from engine._lab.doctor.history import History
from engine._lab.doctor.profile import Profile
from engine._lab.doctor.vitals import Vital
from engine._lab.outcome import Outcome
from engine._lab.tune.comparison import Grounds, Traces
from engine._plan.timing import ZonesDiffer
from engine._sources.listing import NoFiles, NoSuchPath
from engine._sources.tables.objects import DeltaObject, IcebergObject, TablePath
from engine._spec.expressions import parse_expression
from engine._spec.formulas import Formula
from engine._spec.matches import Asof, Interval
from engine._spec.option_values import FrozenMapping
from engine._spec.options import Options
from engine._spec.quantities import Duration, Instant
from engine._spec.ranks import Ranking
from engine._spec.windows import NoWindow
from engine._times.reader import MissingUnit

__all__ = [
    "Asof",
    "DeltaObject",
    "Duration",
    "Formula",
    "FrozenMapping",
    "Grounds",
    "History",
    "IcebergObject",
    "Instant",
    "Interval",
    "MissingUnit",
    "NoFiles",
    "NoSuchPath",
    "NoWindow",
    "Options",
    "Outcome",
    "Profile",
    "Ranking",
    "TablePath",
    "Traces",
    "Vital",
    "ZonesDiffer",
    "parse_expression",
]
