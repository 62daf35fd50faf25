"""Keeps the pickles of versions 1 and 2 loading, which name each class by the private module that defined it."""

import sys
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType

_NAMES_BY_OLD_MODULE = {
    # Version 1.
    "_explain": "Explanation",
    "_expressions": "parse_expression",
    "_io.files": "Files",
    "_job": "Job",
    "_options": "_FrozenMapping",
    "_quantities": "Duration Instant",
    "_results": "Result Stats",
    # Version 2.
    "_api.explain": "Explanation",
    "_api.job": "Job",
    "_api.join": "Join",
    "_errors": "FloodmarkError FloodmarkWarning InputError JobError StateError",
    "_join.results": "JoinResult JoinStats SideResult SideStats",
    "_lab.doctor.diagnosis": "Diagnosis",
    "_lab.doctor.findings": "Finding",
    "_lab.doctor.history": "History",
    "_lab.doctor.joins": "JoinDiagnosis",
    "_lab.doctor.profile": "Profile",
    "_lab.doctor.vitals": "Vital",
    "_lab.tune.comparison": "Grounds Traces",
    "_lab.tune.tuning": "Tuning",
    "_run.results": "Result Stats",
    "_sources.description": "Files",
    "_sources.kafka.description": "Kafka",
    "_sources.listing": "NoFiles",
    "_spec.aggregates": "ApproxDistinct ApproxPercentile ApproxQuantile Collect Count CountDistinct First Increase "
    "Last Max MaxBy Mean Median Merge Min MinBy Quantile Stddev Sum Variance",
    "_spec.expressions": "parse_expression",
    "_spec.formulas": "Formula",
    "_spec.joins": "Side",
    "_spec.lookups": "Lookup",
    "_spec.matches": "Asof Interval",
    "_spec.option_values": "FrozenMapping",
    "_spec.options": "Options",
    "_spec.quantities": "Duration Instant",
    "_spec.ranks": "Ranking",
    "_spec.watermarks": "Adaptive BehindClock Bounded ByRate Hindsight LagStddev Monotonic Never Percentile Punctuated",
    "_spec.windows": "Calendar Cumulative NoWindow Session Sliding Tumbling",
    "_times.reader": "MissingUnit",
}
"""This table records what was released, so it does not change when a class moves."""


def add_old_names(public: Mapping[str, object]) -> None:
    """Make each class importable from its old module, and create that module if it no longer exists."""
    for path, names in _NAMES_BY_OLD_MODULE.items():
        try:
            module = import_module(f"engine.{path}")
        except ModuleNotFoundError:
            module = sys.modules[f"engine.{path}"] = ModuleType(f"engine.{path}")
        for name in names.split():
            vars(module).setdefault(name, public[name.lstrip("_")])
