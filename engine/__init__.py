"""Floodmark: an event-time window engine that runs inside a Python process."""

from engine import aggregates, testing, watermarks, windows
from engine._api import pickles as _pickles
from engine._api.explain import Explanation
from engine._api.job import Job
from engine._api.join import Join
from engine._api.join_stream import JoinStream
from engine._api.stream import Stream
from engine._errors import FloodmarkError, FloodmarkWarning, InputError, JobError, LateRowsWarning, StateError
from engine._join.results import JoinResult, JoinStats, SideResult, SideStats
from engine._lab.doctor.diagnosis import Diagnosis
from engine._lab.doctor.findings import Finding
from engine._lab.doctor.joins import JoinDiagnosis
from engine._lab.doctor.visit import doctor
from engine._lab.tune.tune import tune
from engine._lab.tune.tuning import Tuning
from engine._run.results import Result, Stats
from engine._sources.description import Files
from engine._sources.kafka.description import Kafka
from engine._spec.joins import Side
from engine._spec.lookups import Lookup

_pickles.keep_old_pickles_loading()

__all__ = [
    "Diagnosis",
    "Explanation",
    "Files",
    "Finding",
    "FloodmarkError",
    "FloodmarkWarning",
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
    "Lookup",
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
    "testing",
    "tune",
    "watermarks",
    "windows",
]
