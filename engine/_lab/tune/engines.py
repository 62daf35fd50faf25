"""Describes what Flink, Flink SQL and Spark can do, in terms of a job's options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine._arrow.arrays import Int64s
from engine._errors import JobError, suggest
from engine._lab.durations import in_two_digits
from engine._lab.subjects import Changes, Subject
from engine._lab.tune.rounding import round_delays
from engine._spec.options import Options
from engine._spec.quantities import NANOS, Duration, show
from engine._spec.watermarks import Bounded, Monotonic, Strategy
from engine._spec.windows import Session, Sliding, Tumbling


@dataclass(frozen=True)
class Engine:
    name: str
    """This is the engine's key in `Tuning.settings`."""
    title: str
    lacks: Mapping[str, Any] = field(default_factory=dict)
    """Each option that the engine has no equal of maps to the value that turns it off."""
    interval: str | None = None
    """The engine publishes its watermark on this period, unless the job has a `watermark_interval`."""
    shortfall: int = 0
    """A delay that is written as d acts as `bounded(d)` with this many nanoseconds less."""
    filters_after_watermarks: bool = False

    @property
    def is_other(self) -> bool:
        return self.name != "floodmark"

    @property
    def has_partitions(self) -> bool:
        return "partition" not in self.lacks

    def allows(self, strategy: Strategy) -> bool:
        if not self.is_other or isinstance(strategy, Monotonic):
            return True
        return isinstance(strategy, Bounded) and strategy.delay.nanos % NANOS["ms"] == 0

    def has_window(self, job: Options) -> bool:
        return self is not SPARK or isinstance(job.window, Tumbling | Sliding | Session)

    def restrictions(self, job: Options) -> Changes:
        """Return the changes that take from the job what the engine lacks, and publish watermarks as it does."""
        changes = {name: off for name, off in self.lacks.items() if _is_set(job, name)}
        if self.interval is not None and job.watermark_interval is None:
            changes["watermark_interval"] = self.interval
        return changes

    def partitioning(self, subject: Subject, job: Options, partitions_to_declare: object) -> Changes:
        """Return the changes that make the log's partitions count as they do in the engine."""
        if not self.has_partitions:
            # A topic and aligned files keep their partitions, so the watermark is made to follow the highest.
            return {"max_hold": "0s"} if subject.is_topic or job.align is not None else {}
        # Flink assigns every split before it reads.
        return {"known_partitions": partitions_to_declare} if self.is_other and partitions_to_declare else {}

    def round_delays(self, tick: int) -> Int64s:
        """Return, in ticks and ascending from 0, the delays that look round when they are written for the engine."""
        if not self.is_other:
            return round_delays(tick)
        delays = round_delays(NANOS["ms"]) * (NANOS["ms"] // tick) - self.shortfall // tick
        return delays[delays >= 0]

    def presentable(self, nanos: int) -> Duration:
        """Round a delay up, so that it has two significant digits when it is written for the engine."""
        if not nanos:
            return Duration(0)
        written = max(nanos + self.shortfall, NANOS["ms"] if self.is_other else 1)
        return Duration(max(in_two_digits(written).nanos - self.shortfall, nanos))


def _is_set(job: Options, name: str) -> bool:
    return bool(getattr(job, name) != getattr(_PLAIN, name))


_PLAIN = Options(time="time", window="tumbling(1s)")
_ONLY_FLOODMARK = {"max_hold": None, "confirm_rows": 1, "watermark_per": None}
_NO_PARTITIONS = {"partition": None, "known_partitions": None, "idle_after": None}

FLOODMARK = Engine("floodmark", "Floodmark")
FLINK = Engine("flink", "Flink", _ONLY_FLOODMARK, "200ms")
FLINK_SQL = Engine(
    "flink_sql",
    "Flink SQL",
    _ONLY_FLOODMARK | {"allowed_lateness": 0},
    "200ms",
    shortfall=NANOS["ms"],
    filters_after_watermarks=True,
)
SPARK = Engine("spark", "Spark", _ONLY_FLOODMARK | {"allowed_lateness": 0} | _NO_PARTITIONS, "1s")
ENGINES = {each.name: each for each in (FLOODMARK, FLINK, FLINK_SQL, SPARK)}


def parse_engine(name: object) -> Engine:
    found = ENGINES.get(name.strip().lower().replace("-", "_")) if isinstance(name, str) else None
    if found is None:
        names = [each.replace("_", "-") for each in ENGINES]
        raise JobError(f"tune has no advice for an engine called {show(name)}. {suggest(str(name), names)}")
    return found
