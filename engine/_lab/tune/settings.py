"""This module writes a recommendation as lines to paste into Floodmark, Flink and Spark."""

import json
import re

from engine._spec.options import Options
from engine._spec.quantities import NANOS, Duration
from engine._spec.watermarks import Bounded, Monotonic, Strategy
from engine._spec.windows import Session, Sliding, Tumbling

_JAVA_WORDS = ("_", "default", "final", "import", "long", "new", "return", "switch")
"""A time column might be named after one of these Java keywords."""


def _millis(span: Duration) -> int:
    """Round up to milliseconds, the unit of Flink and Spark. A longer delay loses no more rows."""
    return -(-span.nanos // NANOS["ms"])


def _java_duration(span: Duration) -> str:
    millis = _millis(span)
    return f"Duration.ofMillis({millis}{'L' if millis >= 2**31 else ''})"


def _java_field(column: str) -> str:
    name = re.sub(r"\W", "_", column, flags=re.ASCII)
    return name if name.isidentifier() and name not in _JAVA_WORDS else f"field_{name}"


def settings_for(job: Options, recommended: Strategy, bound: Strategy) -> dict[str, str]:
    """Return the line for each engine that can express it. Flink and Spark have no watermark for each key."""
    settings = {"floodmark": f"watermark = {json.dumps(str(recommended), ensure_ascii=False)}"}
    if not isinstance(bound, Bounded | Monotonic) or job.watermark_per is not None:
        return settings
    delay = getattr(bound, "delay", Duration(0))
    idleness = "" if job.idle_after is None else f".withIdleness({_java_duration(max(job.idle_after, Duration(1)))})"
    settings["flink"] = (
        f"WatermarkStrategy.<Event>forBoundedOutOfOrderness({_java_duration(delay)})"
        f".withTimestampAssigner((event, timestamp) -> event.{_java_field(job.time)}){idleness}"
    )
    # Spark has one watermark for all partitions, and no cumulative or calendar windows.
    if job.partition is None and job.align is None and isinstance(job.window, Tumbling | Sliding | Session):
        # Spark has no allowed lateness either: it drops a window when the watermark reaches the window's end.
        millis = _millis(Duration(delay.nanos + job.allowed_lateness.nanos))
        settings["spark"] = f'.withWatermark({json.dumps(job.time)}, "{millis} milliseconds")'
    return settings
