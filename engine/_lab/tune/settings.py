"""Lines to paste into Floodmark, Flink and Spark."""

import json

from engine._spec.options import Options
from engine._spec.quantities import NANOS, Duration
from engine._spec.watermarks import Bounded, Strategy


def _millis(span: Duration) -> int:
    """Both engines count in milliseconds. Rounding up loses no more rows."""
    return -(-span.nanos // NANOS["ms"])


def _java(span: Duration) -> str:
    millis = _millis(span)
    return f"Duration.ofMillis({millis}{'L' * (millis >= 2**31)})"


def settings_for(job: Options, recommended: Strategy, bound: Bounded | None) -> dict[str, str]:
    settings = {"floodmark": f"watermark = {json.dumps(str(recommended), ensure_ascii=False)}"}
    if bound is not None:
        idleness = "" if job.idle_after is None else f".withIdleness({_java(max(job.idle_after, Duration(1)))})"
        settings["flink"] = f"WatermarkStrategy.forBoundedOutOfOrderness({_java(bound.delay)}){idleness}"
        # Spark has no allowed lateness: it drops a window when the watermark reaches the window's end.
        millis = _millis(Duration(bound.delay.nanos + job.allowed_lateness.nanos))
        settings["spark"] = f'.withWatermark({json.dumps(job.time)}, "{millis} milliseconds")'
    return settings
