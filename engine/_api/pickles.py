"""A pickle names each class by its module. These are the modules of earlier releases that have since moved."""

import sys
from types import ModuleType

from engine._api.explain import Explanation
from engine._api.job import Job
from engine._run.results import Result, Stats
from engine._sources.description import Files
from engine._spec.expressions import parse_expression
from engine._spec.option_values import FrozenMapping
from engine._spec.quantities import Duration, Instant

_MOVED: dict[str, dict[str, object]] = {
    "engine._job": {"Job": Job},
    "engine._options": {"_FrozenMapping": FrozenMapping},
    "engine._quantities": {"Duration": Duration, "Instant": Instant},
    "engine._expressions": {"parse_expression": parse_expression},
    "engine._io": {},
    "engine._io.files": {"Files": Files},
    "engine._results": {"Result": Result, "Stats": Stats},
    "engine._explain": {"Explanation": Explanation},
}


def keep_old_pickles_loading() -> None:
    for name, contents in _MOVED.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(contents, __path__=[])
