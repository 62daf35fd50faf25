"""Lines to paste into Floodmark, Flink and Spark."""

import json
import re

from engine._spec.options import Options
from engine._spec.quantities import NANOS, Duration
from engine._spec.watermarks import Bounded, Monotonic, Strategy
from engine._spec.windows import Session, Sliding, Tumbling

_JAVA_WORDS = ("_", "default", "final", "import", "long", "new", "return", "switch")
"""Those of its keywords that a column of times might be called."""


def _millis(span: Duration) -> int:
    """Both engines count in milliseconds. Rounding up loses no more rows."""
    return -(-span.nanos // NANOS["ms"])


def _java(span: Duration) -> str:
    millis = _millis(span)
    return f"Duration.ofMillis({millis}{'L' * (millis >= 2**31)})"


def _field(column: str) -> str:
    name = re.sub(r"\W", "_", column, flags=re.ASCII)
    return name if name.isidentifier() and name not in _JAVA_WORDS else f"field_{name}"


def settings_for(job: Options, recommended: Strategy, bound: Strategy) -> dict[str, str]:
    """Neither engine has a watermark for each key."""
    settings = {"floodmark": f"watermark = {json.dumps(str(recommended), ensure_ascii=False)}"}
    if not isinstance(bound, Bounded | Monotonic) or job.watermark_per is not None:
        return settings
    delay = getattr(bound, "delay", Duration(0))
    idleness = "" if job.idle_after is None else f".withIdleness({_java(max(job.idle_after, Duration(1)))})"
    settings["flink"] = (
        f"WatermarkStrategy.<Event>forBoundedOutOfOrderness({_java(delay)})"
        f".withTimestampAssigner((event, timestamp) -> event.{_field(job.time)}){idleness}"
    )
    # Spark has one watermark for all partitions, and no cumulative or calendar windows.
    if job.partition is None and job.align is None and isinstance(job.window, Tumbling | Sliding | Session):
        # Nor has it allowed lateness: it drops a window when the watermark reaches the window's end.
        millis = _millis(Duration(delay.nanos + job.allowed_lateness.nanos))
        settings["spark"] = f'.withWatermark({json.dumps(job.time)}, "{millis} milliseconds")'
    return settings
