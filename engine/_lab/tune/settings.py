"""This module writes a recommendation as text to paste into Floodmark, Flink, Flink SQL and Spark."""

import json
import re

from engine._lab.subjects import Changes
from engine._lab.tune.engines import FLINK, FLINK_SQL, SPARK, Engine
from engine._spec.options import Options
from engine._spec.quantities import NANOS, Duration, parse_duration
from engine._spec.watermarks import Bounded, Monotonic, Strategy

_JAVA_WORDS = ("_", "default", "final", "import", "long", "new", "return", "switch")
"""A time column might be named after one of these Java keywords."""
_SQL_UNITS = {"DAY": 86_400_000, "HOUR": 3_600_000, "MINUTE": 60_000, "SECOND": 1000}
_FLINK_INTERVAL = parse_duration(FLINK.interval)


def _millis(span: Duration) -> int:
    """Round up to milliseconds, the unit of Flink and Spark. A longer delay loses no more rows."""
    return -(-span.nanos // NANOS["ms"])


def _delay_of(bound: Strategy) -> Duration:
    return bound.delay if isinstance(bound, Bounded) else Duration(0)


def _java_duration(span: Duration) -> str:
    millis = _millis(span)
    return f"Duration.ofMillis({millis}{'L' if millis >= 2**31 else ''})"


def _java_field(column: str) -> str:
    name = re.sub(r"\W", "_", column, flags=re.ASCII)
    return name if name.isidentifier() and name not in _JAVA_WORDS else f"field_{name}"


def sql_interval(bound: Strategy, more: int = 0) -> str:
    """Return the SQL interval that acts as this fixed bound, with `more` nanoseconds of delay."""
    millis = _millis(Duration(_delay_of(bound).nanos + more + FLINK_SQL.shortfall))
    unit = next((unit for unit, length in _SQL_UNITS.items() if millis % length == 0), "SECOND")
    whole, fraction = divmod(millis, _SQL_UNITS[unit])
    if whole < 1000 or unit == "DAY":
        # The leading field has two digits unless it declares more. Flink takes up to three, and six for days.
        precision = f"({len(str(whole))})" if whole >= 100 else ""
        return f"INTERVAL '{whole}{f'.{fraction:03}'.rstrip('.0') if fraction else ''}' {unit}{precision}"
    days, rest = divmod(millis, _SQL_UNITS["DAY"])
    clock = f"{rest // 3_600_000:02}:{rest // 60_000 % 60:02}:{rest // 1000 % 60:02}.{rest % 1000:03}"
    return f"INTERVAL '{days} {clock}' DAY{f'({len(str(days))})' if days >= 100 else ''} TO SECOND"


def label_for(engine: Engine, strategy: Strategy) -> str:
    """Return the name under which a strategy is shown. Flink SQL's delays are round only in its own spelling."""
    return (
        sql_interval(strategy) if engine is FLINK_SQL and isinstance(strategy, Bounded | Monotonic) else str(strategy)
    )


def _preconditions(job: Options, comment: str) -> list[str]:
    """Return comments on the rows that the figures assume to be dropped. Names are cut to harmless characters."""
    time, rows = _java_field(job.time), []
    if job.on_invalid != "raise":
        rows.append(f"whose {time} is missing or unreadable")
    if job.valid_range is not None:
        start, end = job.valid_range
        limits = [text for bound, text in ((start, f"before {start}"), (end, f"from {end} on")) if bound]
        rows.append(f"whose {time} is {' or '.join(limits)}")
    if job.max_future is not None:
        rows.append(f"whose {time} is over {job.max_future} after their arrival")
    if job.confirm_rows > 1:
        rows.append(f"whose {time} is far ahead of the rows around them")
    return [f"{comment} Before watermarks are assigned, drop the rows {each}." for each in rows]


def _for_floodmark(changes: Changes) -> list[str]:
    """Return lines of TOML, whose strings, integers and arrays are spelled as in JSON."""
    lines = []
    for name, value in changes.items():
        if value is None:
            lines.append(f"# Remove {name}.")
        else:
            spelled = [each or "" for each in value] if name == "valid_range" else value
            lines.append(f"{name} = {json.dumps(spelled, ensure_ascii=False)}")
    return lines


def _for_flink(job: Options, bound: Strategy) -> list[str]:
    lines = _preconditions(job, "//")
    if job.watermark_interval not in (None, _FLINK_INTERVAL):
        lines.append(f"// Set pipeline.auto-watermark-interval to {_millis(job.watermark_interval)} ms.")
    idleness = "" if job.idle_after is None else f".withIdleness({_java_duration(max(job.idle_after, Duration(1)))})"
    return [
        *lines,
        f"WatermarkStrategy.<Event>forBoundedOutOfOrderness({_java_duration(_delay_of(bound))})"
        f".withTimestampAssigner((event, timestamp) -> event.{_java_field(job.time)}){idleness}",
    ]


def _for_flink_sql(job: Options, bound: Strategy) -> list[str]:
    # SQL has no allowed lateness, so the delay takes its place.
    time = "`" + job.time.replace("`", "``") + "`"
    lines = [
        *_preconditions(job, "--"),
        f"WATERMARK FOR {time} AS {time} - {sql_interval(bound, job.allowed_lateness.nanos)}",
        f"SET 'pipeline.auto-watermark-interval' = '{_millis(job.watermark_interval or _FLINK_INTERVAL)} ms';",
    ]
    if job.idle_after is not None:
        millis = max(_millis(job.idle_after), 1)  # Zero would turn idleness off.
        timeout = f"{millis} ms" if millis % 1000 else f"{millis // 1000} s"
        lines.append(f"SET 'table.exec.source.idle-timeout' = '{timeout}';")
    return lines


def _for_spark(job: Options, bound: Strategy) -> list[str]:
    # Spark has no allowed lateness either: it drops a window when the watermark reaches the window's end.
    millis = _millis(Duration(_delay_of(bound).nanos + job.allowed_lateness.nanos))
    lines = [*_preconditions(job, "#"), f'.withWatermark({json.dumps(job.time)}, "{millis} milliseconds")']
    if job.watermark_interval is not None:
        lines.append("# On the stream's writer:")
        lines.append(f'.trigger(processingTime="{_millis(job.watermark_interval)} milliseconds")')
    return lines


def settings_for(engine: Engine, job: Options, changes: Changes, bound: Strategy) -> dict[str, str]:
    """Return the text for each engine that can express the recommended job, with `bound` as its watermark."""
    settings = {"floodmark": _for_floodmark(changes)}
    if isinstance(bound, Bounded | Monotonic) and job.watermark_per is None:
        settings |= {FLINK.name: _for_flink(job, bound), FLINK_SQL.name: _for_flink_sql(job, bound)}
        # Spark has one watermark for all partitions.
        if engine is SPARK or (job.partition is None and job.align is None and SPARK.has_window(job)):
            settings[SPARK.name] = _for_spark(job, bound)
    return {name: "\n".join(lines) for name, lines in settings.items()}
