"""Floodmark is an event-time window engine that runs inside a Python process. Start with `Job`."""

import inspect as _inspect
import sys as _sys

from engine import aggregates, sinks, testing, values, watermarks, windows
from engine._api.explain import Explanation
from engine._api.flow import Flow
from engine._api.flow_stream import FlowStream
from engine._api.job import Job
from engine._api.join import Join
from engine._api.replay import Replay
from engine._api.stream import JoinStream, Stream
from engine._errors import FloodmarkError, FloodmarkWarning, InputError, JobError, LateRowsWarning, StateError
from engine._join.results import JoinResult, JoinStats, SideResult, SideStats
from engine._lab.doctor.diagnosis import Diagnosis, FlowDiagnosis
from engine._lab.doctor.doctor import doctor
from engine._lab.doctor.findings import Finding
from engine._lab.doctor.joins import JoinDiagnosis
from engine._lab.tune.tune import tune
from engine._lab.tune.tuning import FlowTuning, Tuning
from engine._migrations import pickles as _old_pickles
from engine._run.flow_results import FlowResult, FlowStats, LogResult
from engine._run.results import Result, Stats
from engine._sources.description import Files
from engine._sources.kafka.description import Kafka
from engine._spec.joins import Side
from engine._spec.lookups import Lookup
from engine._version import VERSION as _VERSION

__version__ = _VERSION

__all__ = [
    "Diagnosis",
    "Explanation",
    "Files",
    "Finding",
    "FloodmarkError",
    "FloodmarkWarning",
    "Flow",
    "FlowDiagnosis",
    "FlowResult",
    "FlowStats",
    "FlowStream",
    "FlowTuning",
    "InputError",
    "Job",
    "JobError",
    "Join",
    "JoinDiagnosis",
    "JoinResult",
    "JoinStats",
    "JoinStream",
    "Kafka",
    "LateRowsWarning",
    "LogResult",
    "Lookup",
    "Replay",
    "Result",
    "Side",
    "SideResult",
    "SideStats",
    "StateError",
    "Stats",
    "Stream",
    "Tuning",
    "aggregates",
    "doctor",
    "sinks",
    "testing",
    "tune",
    "values",
    "watermarks",
    "windows",
]


def _use_public_names() -> dict[str, object]:
    """Name each exported class and function after its public module, since pickles store that name."""
    public = {}
    for module in (_sys.modules[__name__], aggregates, sinks, values, watermarks, windows):
        for name in module.__all__:
            if callable(exported := getattr(module, name)):
                exported.__module__, exported.__qualname__ = module.__name__, name
                public[name] = exported
    return public


def _hide_base_classes(kind: type) -> None:
    """Rename the methods that a public class inherits, since Python's errors for wrong arguments show their names."""
    for base in (base for base in kind.__mro__[1:-1] if base.__name__ not in __all__):
        for name, method in vars(base).items():
            if _inspect.isfunction(method) and method.__module__.startswith("engine."):
                _inspect.unwrap(method).__qualname__ = kind.__name__ if name == "__init__" else name


_old_pickles.add_old_names(_use_public_names())
for _kind in (Job, Join, Flow, Stream, Result):
    _hide_base_classes(_kind)
