"""A runtime's numbers as Prometheus metrics. Any thread may ask for them while the runtime works."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC
from types import MappingProxyType

import numpy as np
import pyarrow as pa
from prometheus_client import CollectorRegistry, Metric, registry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from engine._api.explain import fixed_delay
from engine._errors import JobError
from engine._plan.timing import END, UNSET
from engine._run.progress import Progress, observing
from engine._run.results import Stats
from engine._run.runtime import Runtime

MOST_PARTITIONS = 100
_LONGEST_LABEL = 200
_FATES = ("accepted", "late", "rejected", "filtered", "unassigned")

# Each has the label `stream`, and those named here.
_COUNTERS = {
    "input_rows": ("Rows read.",),
    "rows": ("Rows read, by what became of them.", "fate"),
    "out_of_order_rows": ("Rows before the highest earlier event time.",),
    "results": ("Rows of results.",),
    "busy_seconds": ("Time spent reading and computing, summed over threads.", "stage"),
}
_GAUGES = {
    "watermark_timestamp_seconds": ("The watermark.",),
    "clock_timestamp_seconds": ("The clock, which the rows drive.",),
    "watermark_delay_seconds": ("The delay of the job's strategy, or 0 if it has no fixed one.",),
    "watermark_lag_seconds": ("The clock less the watermark.",),
    "watermark_rate_ratio": ("Seconds that the watermark gained for each second of the clock, of late.",),
    "late_ratio": ("Late rows, as a share of those that were not filtered.",),
    "partition_spread_seconds": ("From the lowest watermark of an active partition to the highest of any.",),
    "open_windows": ("Windows that have not expired.",),
    "state_bytes": ("The memory that the state takes.",),
    "partitions": ("Partitions, shown or not.", "state"),
    "partition_watermark_timestamp_seconds": ("The watermarks of the lowest partitions.", "partition"),
    "held_by": ("1 for the partition that holds the watermark back.", "partition"),
}

_Measurement = tuple[str, float | None, *tuple[str, ...]]
"""A name, a value if there is one, and the values of its labels."""


def families(runtimes: Mapping[str, Runtime | Stats], most_partitions: int) -> Iterator[Metric]:
    """Only the stats are known of a run on Ray, and of a stream that has had no row."""
    found = {
        name: kind(f"floodmark_{name}", text, labels=["stream", *labels])
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES))
        for name, (text, *labels) in table.items()
    }
    for stream, runtime in runtimes.items():
        if isinstance(runtime, Runtime):
            samples = [*_of_stats(runtime.stats), *_of_runtime(runtime, most_partitions)]
        else:
            samples = [*_of_stats(runtime), *_of_times(runtime)]
        for name, value, *labels in samples:
            if value is not None:
                found[name].add_metric([stream, *labels], value)
    return iter(found.values())


def _of_stats(stats: Stats) -> Iterator[_Measurement]:
    yield "input_rows", stats.rows
    yield from (("rows", getattr(stats, fate), fate) for fate in _FATES)
    yield "out_of_order_rows", stats.out_of_order
    yield "results", stats.emitted
    yield "watermark_lag_seconds", stats.watermark_lag
    yield "watermark_rate_ratio", stats.watermark_rate
    yield "late_ratio", stats.late_share
    yield "partition_spread_seconds", stats.partition_spread
    yield "open_windows", stats.open_windows
    yield "state_bytes", stats.state_bytes


def _of_times(stats: Stats) -> Iterator[_Measurement]:
    for name, time in (("watermark", stats.watermark), ("clock", stats.clock)):
        yield f"{name}_timestamp_seconds", None if time is None else time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _of_runtime(runtime: Runtime, most_partitions: int) -> list[_Measurement]:
    plan, time = runtime.plan, runtime.time
    second = 10**9 // plan.timing.tick

    def seconds(ticks: int) -> float | None:
        return ticks / second if UNSET < ticks < END else None

    with time.lock:
        samples: list[_Measurement] = [
            ("busy_seconds", runtime.reading_seconds, "reading"),
            ("busy_seconds", runtime.computing_seconds, "computing"),
            ("watermark_timestamp_seconds", seconds(time.watermark)),
            ("clock_timestamp_seconds", seconds(time.clock)),
            ("watermark_delay_seconds", (fixed_delay(plan.job, plan.timing) or 0) / second),
        ]
        if plan.partition is None:
            return samples
        marks, _, _, idle = time.partitions()
        # The active come first, from the lowest up: those are the ones that matter.
        lowest = np.lexsort((marks, idle))[: max(most_partitions, 1)].tolist()
        labels = _labels([time.name(number) for number in lowest])
        ended = time.watermark == END
    samples += [("partitions", int(idle.sum()), "idle"), ("partitions", int((~idle).sum()), "active")]
    if lowest and not idle[lowest[0]] and not ended:
        samples.append(("held_by", 1, labels[0]))
    for number, label in zip(lowest[:most_partitions], labels, strict=False):
        samples.append(("partition_watermark_timestamp_seconds", seconds(int(marks[number])), label))
    return samples


def _labels(names: list[object]) -> list[str]:
    """Distinct, even for null beside "null", or for long names that begin alike."""
    labels: dict[str, None] = {}
    for name in names:
        name = name.value if isinstance(name, pa.Scalar) else name  # type: ignore[attr-defined]
        text = name.decode(errors="backslashreplace") if isinstance(name, bytes) else str(name)
        label = "null" if name is None else text[:_LONGEST_LABEL]
        while label in labels:
            label += f" #{len(labels)}"
        labels[label] = None
    return list(labels)


class _OfReplay(registry.Collector):
    runtime: Runtime | Stats = Stats()
    lag: Mapping[int, int] = MappingProxyType({})

    def follow(self, progress: Progress) -> None:
        self.runtime = progress.runtime or progress.stats
        self.lag = progress.lag or {}

    def collect(self) -> Iterator[Metric]:
        yield from families({"default": self.runtime}, MOST_PARTITIONS)
        if lag := self.lag:
            text, labels = "Offsets of a topic that are yet to be read.", ["stream", "partition"]
            family = GaugeMetricFamily("floodmark_consumer_lag_messages", text, labels=labels)
            for partition, behind in lag.items():
                family.add_metric(["default", str(partition)], behind)
            yield family


@contextmanager
def serving(host: str, port: int) -> Iterator[int]:
    """Serves the metrics of any replay in the block. Gives the port, which the system picks for 0."""
    collector, metrics = _OfReplay(), CollectorRegistry()
    metrics.register(collector)
    try:
        server, thread = start_http_server(port, host, metrics)
    except (OSError, UnicodeError) as error:
        raise JobError(
            f"Cannot serve metrics on {host}, port {port}: {getattr(error, 'strerror', None) or error}. "
            "Give another --metrics-port or --metrics-host."
        ) from None
    try:
        with observing(collector.follow):
            yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
