"""Floodmark: an event-time window engine that runs inside a Python process."""

from engine import aggregates, testing, watermarks, windows
from engine._doctor.diagnosis import Diagnosis, doctor
from engine._doctor.findings import Finding
from engine._errors import FloodmarkError, InputError, JobError, StateError
from engine._explain import Explanation
from engine._io.files import Files
from engine._job import Job
from engine._results import Result, Stats
from engine._stream import Stream
from engine._tune.tune import tune
from engine._tune.tuning import Tuning

__all__ = [
    "Diagnosis",
    "Explanation",
    "Files",
    "Finding",
    "FloodmarkError",
    "InputError",
    "Job",
    "JobError",
    "Result",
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
