"""An executor's numbers as Prometheus metrics. Any thread may ask for them while the executor works."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa
from prometheus_client import CollectorRegistry, Metric, registry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from engine._api.explain import fixed_delay
from engine._errors import JobError
from engine._exec.executor import Executor
from engine._join.results import SideStats
from engine._plan.timing import END, UNSET
from engine._run.log_state import LogState
from engine._run.progress import Progress, observing
from engine._run.results import Stats
from engine._write.watching import SinkStatus, sink_watcher, watching

MOST_PARTITIONS = 100
_LONGEST_LABEL = 200
_FATES = ("accepted", "late", "rejected", "filtered", "unassigned")

# Each has the label `stream`, and those named here. A measurement of one log of a join also has `side`.
_COUNTERS = {
    "input_rows": ("Rows read.",),
    "rows": ("Rows read, by what became of them.", "fate"),
    "out_of_order_rows": ("Rows before the highest earlier event time.",),
    "unmatched_rows": ("Rows of a join's side that are known to have no match.",),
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
    "waiting_rows": ("Rows of a join's side that are held.",),
    "state_bytes": ("The memory that the state takes.",),
    "partitions": ("Partitions, shown or not.", "state"),
    "partition_watermark_timestamp_seconds": ("The watermarks of the lowest partitions.", "partition"),
    "held_by": ("1 for the partition that holds the watermark back.", "partition"),
}

_Measurement = tuple[str, float | None, *tuple[str, ...]]
"""A name, a value if there is one, and the values of its labels."""


def families(executors: Mapping[str, Executor[Any, Any]], most_partitions: int) -> Iterator[Metric]:
    found = {
        name: kind(f"floodmark_{name}", text, labels=["stream", *labels, "side"])
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES))
        for name, (text, *labels) in table.items()
    }
    for stream, executor in executors.items():
        query, stats = executor.query, executor.stats
        samples: list[_Measurement] = [
            ("results", stats.emitted),
            ("open_windows", stats.open_windows),
            ("state_bytes", stats.state_bytes),
            ("busy_seconds", executor.reading_seconds, "reading"),
            ("busy_seconds", executor.computing_seconds, "computing"),
        ]
        for side, log, own in zip(query.log_names, executor.logs, query.stats_by_log(stats), strict=True):
            of_log = [*_stats_measurements(own), *_time_measurements(log, most_partitions)]
            samples += [(*each, side) for each in of_log] if side else of_log
        for name, value, *labels in samples:
            if value is not None:
                found[name].add_metric([stream, *labels], value)
    return iter(found.values())


def _stats_measurements(stats: Stats) -> Iterator[_Measurement]:
    yield "input_rows", stats.rows
    yield from (("rows", getattr(stats, fate), fate) for fate in _FATES)
    yield "out_of_order_rows", stats.out_of_order
    yield "watermark_lag_seconds", stats.watermark_lag
    yield "watermark_rate_ratio", stats.watermark_rate
    yield "late_ratio", stats.late_share
    yield "partition_spread_seconds", stats.partition_spread
    if isinstance(stats, SideStats):
        yield "unmatched_rows", stats.unmatched
        yield "waiting_rows", stats.waiting


def _time_measurements(log: LogState, most_partitions: int) -> list[_Measurement]:
    plan, time = log.plan, log.time
    second = 10**9 // plan.timing.tick

    def seconds(ticks: int) -> float | None:
        return ticks / second if UNSET < ticks < END else None

    with time.lock:
        samples: list[_Measurement] = [
            ("watermark_timestamp_seconds", seconds(time.watermark)),
            ("clock_timestamp_seconds", seconds(time.clock)),
            ("watermark_delay_seconds", (fixed_delay(plan.job, plan.timing) or 0) / second),
        ]
        if plan.partition is None:
            return samples
        marks, _, _, idle = time.partitions()
        # The active partitions come first, from the lowest up, as those are the ones that matter.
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
    """Return labels that are distinct, even for null beside "null", or for long names that begin alike."""
    labels: dict[str, None] = {}
    for name in names:
        name = name.value if isinstance(name, pa.Scalar) else name  # type: ignore[attr-defined]
        text = name.decode(errors="backslashreplace") if isinstance(name, bytes) else str(name)
        label = "null" if name is None else text[:_LONGEST_LABEL]
        while label in labels:
            label += f" #{len(labels)}"
        labels[label] = None
    return list(labels)


def _sink_families(sinks: Mapping[str, SinkStatus]) -> Iterator[Metric]:
    def waited(status: SinkStatus) -> float:
        since = status.busy_since
        return 0.0 if since is None else monotonic() - since

    measures: list[tuple[Any, str, str, Callable[[SinkStatus], float]]] = [
        (CounterMetricFamily, "rows", "Rows that the sink has acknowledged.", lambda each: each.delivered_rows),
        (CounterMetricFamily, "failures", "Attempts that failed and were repeated.", lambda each: each.failures),
        (CounterMetricFamily, "busy_seconds", "Time for which it held the run.", lambda each: each.busy_seconds),
        (GaugeMetricFamily, "pending_rows", "Rows that are yet to be delivered.", lambda each: each.pending_rows),
        (GaugeMetricFamily, "up", "0 while the sink's last attempt has failed.", lambda each: not each.is_away),
        (GaugeMetricFamily, "waiting_seconds", "How long the run has now been waiting for it.", waited),
    ]
    for kind, name, text, measure in measures:
        family = kind(f"floodmark_sink_{name}", text, labels=["stream", "table"])
        for table, status in sinks.items():
            family.add_metric(["default", table], float(measure(status)))
        yield family


class _ReplayCollector(registry.Collector):
    sinks: Mapping[str, SinkStatus] = MappingProxyType({})
    executor: Executor[Any, Any] | None = None
    lag: Mapping[int, int] = MappingProxyType({})

    def note_progress(self, progress: Progress) -> None:
        self.executor = progress.executor
        self.lag = progress.lag or {}

    def note_sinks(self, sinks: Mapping[str, SinkStatus]) -> None:
        self.sinks = sinks

    def collect(self) -> Iterator[Metric]:
        if self.sinks:
            yield from _sink_families(self.sinks)
        yield from families({} if self.executor is None else {"default": self.executor}, MOST_PARTITIONS)
        if lag := self.lag:
            text, labels = "Offsets of a topic that are yet to be read.", ["stream", "partition"]
            family = GaugeMetricFamily("floodmark_consumer_lag_messages", text, labels=labels)
            for partition, behind in lag.items():
                family.add_metric(["default", str(partition)], behind)
            yield family


@contextmanager
def serving(host: str, port: int) -> Iterator[int]:
    """Serve the metrics of any run in the block. Yield the port, which the system picks for 0."""
    collector, metrics = _ReplayCollector(), CollectorRegistry()
    metrics.register(collector)
    try:
        server, thread = start_http_server(port, host, metrics)
    except (OSError, UnicodeError) as error:
        raise JobError(
            f"Cannot serve metrics on {host}, port {port}: {getattr(error, 'strerror', None) or error}. "
            "Give another --metrics-port or --metrics-host."
        ) from None
    try:
        with observing(collector.note_progress), watching(sink_watcher, collector.note_sinks):
            yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
