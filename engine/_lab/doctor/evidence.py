"""Evidence combines what the replay showed with what is normal for this job and log. Times are in ticks."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._api import wording
from engine._api.explain import fixed_delay, length, moment, partition_phrase, spelled
from engine._api.wording import counted
from engine._arrow.arrays import Int64s
from engine._arrow.types import Scalar
from engine._kernels.watermarks.generators import Generator
from engine._lab.doctor.disorder import quantile
from engine._lab.doctor.examination import Examination
from engine._lab.doctor.holding import StallTracker
from engine._lab.doctor.limits import Limits
from engine._lab.doctor.records import Sample
from engine._lab.durations import in_two_digits
from engine._plan.timing import END, UNSET
from engine._spec.quantities import Duration
from engine._spec.watermarks import Punctuated
from engine._spec.windows import Calendar, Session, local_step

_CALENDAR_DAYS = {"week": 7, "month": 30, "quarter": 91, "year": 365}
_LEAST_TO_BLAME = 5
_MOST_PARTITIONS_LISTED = 64
_ROWS_TO_JUDGE_ARRIVALS = 100
_PLAIN_NAME = re.compile(r"\w[\w.:/-]{0,40}", re.ASCII)


def distance(start: Int64s, end: Int64s) -> NDArray[np.float64]:
    """Return `end - start` as floats, using approximate arithmetic where the integers might overflow."""
    rough = end.astype(float) - start.astype(float)
    return np.where(np.abs(rough) < END / 2, end - start, rough)


def weighted_median(values: NDArray[Any], weights: NDArray[Any]) -> float:
    order = np.argsort(values)
    totals = np.cumsum(weights[order])
    return float(values[order][totals.searchsorted(totals[-1] / 2)]) if len(values) else 0.0


class Evidence:
    def __init__(self, seen: Examination, limits: Limits) -> None:
        self.seen, self.limits, self.job, self.stats = seen, limits, seen.job, seen.stats
        self.plan, self.timing = seen.plan, seen.plan.timing
        self.second = 10**9 // self.timing.tick
        holding = seen.holding or StallTracker(Generator(), END, 0)
        self.rows = holding.rows
        """This many rows were neither rejected nor filtered."""
        last, self.stalls, paces = holding.finish()
        time = seen.time
        self.last_marks, self.partition_rows, self.last_clocks, _ = time.partitions()
        self.outliers, lag_sums = seen.disorder.finish()
        self.paces, self.lag_sums = (_resized(each, time.partition_count) for each in (paces, lag_sums))
        charted = self.last_marks[None, : seen.series.CHARTED_PARTITIONS]
        seen.series.add(last, charted, np.array([seen.late.total]))
        self.moments, self.marks, self.late_so_far = seen.series.joined()
        self.watermark = UNSET if seen.shadowed else time.watermark
        self.clock_span = 0 if time.clock == UNSET else min(time.clock - time.first_clock, END)
        if seen.shadowed:
            self.stats = replace(self.stats, watermark=None, held_by=None, watermark_lag=None, watermark_rate=None)
        self.partitioned = self.plan.partition is not None
        self.loses_rows = self.stats.late_share > limits.late

    @cached_property
    def longest_silences(self) -> NDArray[np.float64]:
        """Return each partition's longest time on the clock without a row, up to the end of the log."""
        time = self.seen.time
        ongoing = distance(np.maximum(self.last_clocks, time.first_clock), np.array([time.clock]))
        longest: NDArray[np.float64] = np.maximum(self.paces["silence"], ongoing)
        return longest

    @cached_property
    def partitions_to_declare(self) -> tuple[int | str, ...] | str | None:
        """Return a value for `known_partitions`, or None if the job has no undeclared partitions.

        A list also serves a live job, so it is preferred wherever flags and TOML can spell it.
        """
        job, count = self.job, self.seen.time.partition_count
        if job.partition is None or job.known_partitions is not None or self.seen.subject.is_topic or not self.rows:
            return None
        if count > _MOST_PARTITIONS_LISTED:
            return "scan"
        names = [self.seen.time.name(number) for number in range(count)]
        are_plain = all(type(name) is int or (type(name) is str and _PLAIN_NAME.fullmatch(name)) for name in names)
        return tuple(sorted(names)) if are_plain and names != ["scan"] else "scan"

    @cached_property
    def is_arrival_frozen(self) -> bool:
        """Return whether all rows of a long log have one arrival time, such as the time of its export."""
        if self.job.arrival is None or self.rows < _ROWS_TO_JUDGE_ARRIVALS:
            return False
        times = self.seen.sample["time"]
        is_long = np.ptp(np.quantile(times.astype(float), [0.1, 0.9])) > self.timing.span(self.limits.lag)
        return bool(is_long and not self.clock_span and not self.stats.arrival_backwards)

    @property
    def has_arrivals(self) -> bool:
        """Return whether the job has arrival times that move."""
        return self.job.arrival is not None and not self.is_arrival_frozen

    @cached_property
    def is_arrival_a_copy(self) -> bool:
        """Return whether the arrival time repeats the event time, as the timestamp of a Kafka record often does."""
        if self.job.arrival is None or self.rows < _ROWS_TO_JUDGE_ARRIVALS:
            return False
        return np.array_equal(self.seen.sample["arrival"], self.seen.sample["time"])

    # These properties estimate what is normal.

    @cached_property
    def delay(self) -> int:
        """Return the delay by which the job intends its watermark to trail, or an estimate if it is not fixed."""
        fixed = 0 if self.seen.shadowed else fixed_delay(self.job, self.timing)
        if fixed is not None:
            return fixed
        if isinstance(self.job.watermark, Punctuated):
            marked = self.moments[self.moments["highest"] != UNSET]
            trails = distance(marked["highest"], marked["clock"])
            return max(int(np.quantile(trails, 0.1)), 0) if len(trails) else 0
        return quantile(self.seen.disorder.lags, 0.999)

    @cached_property
    def rise(self) -> float:
        """Return the mean step by which the watermark rises in a typical row's partition."""
        paces = self.paces
        total = distance(paces["first_mark"], self.last_marks) - paces["longest_rise"]
        means = np.where(paces["rises"] > 1, total / np.maximum(paces["rises"] - 1, 1), 0)
        return weighted_median(np.maximum(means, 0), self.partition_rows)

    @cached_property
    def pace(self) -> float:
        """Return how long a typical row's partition may go without a row or a rise, ignoring its longest silence."""
        return max(weighted_median(self.paces["next_silence"], self.partition_rows), self.rise)

    @cached_property
    def window_size(self) -> int:
        """Return the window's size, or the gap for sessions. The result is 0 if each row has its own gap."""
        window: Any = self.job.window
        if isinstance(window, Calendar):
            return self.timing.span(local_step(window)) or _CALENDAR_DAYS[window.unit] * 86_400 * self.second
        return self.timing.span(window.gap if isinstance(window, Session) else window.size)

    @cached_property
    def idle_after(self) -> Duration:
        """Return an idle timeout that normal silences do not reach."""
        return self.rounded(max(2 * self.pace, self.delay, self.timing.span(self.limits.lag) / 3, 1))

    @cached_property
    def slack(self) -> float:
        """Return how far a healthy watermark may trail merely because it rises in steps."""
        job, span = self.job, self.timing.span
        return 3 * self.pace + (job.confirm_rows - 1) * self.rise + span(job.watermark_interval) + span(job.align)

    @cached_property
    def chosen_wait(self) -> int:
        """Return the job's `idle_after`, or 0 if that is unset or too long to be of use."""
        span = self.timing.span
        useful = max(self.window_size, 10 * span(self.limits.lag), span(self.idle_after))
        return span(self.job.idle_after) if span(self.job.idle_after) <= useful else 0

    @cached_property
    def lag_limit(self) -> float:
        patience = max(self.timing.span(self.limits.lag), self.window_size / 10)
        return patience + self.delay + self.slack + self.chosen_wait

    @cached_property
    def spread_limit(self) -> float:
        return max(self.timing.span(self.limits.spread), self.delay) + self.slack

    # These methods format values for messages.

    def at(self, ticks: Any) -> str:
        return moment(self.timing, int(ticks))

    def long(self, ticks: Any) -> str:
        return length(self.timing, float(ticks))

    def share(self, rows: float) -> str:
        return f"{counted(rows, 'row')} ({wording.share(rows / max(self.stats.rows - self.stats.filtered, 1))})"

    def partition(self, number: Any) -> str:
        return partition_phrase(self.seen.log, int(number))

    def place(self, row: Any, partition: Any = None) -> str:
        """Describe a row by its number, file and partition. Numbers count from 0 in the whole input, like `_row`."""
        text = f"row {int(row):,}"
        files = [file for file in self.seen.files if file.first_row <= row]
        if files:
            within = f", which is row {int(row) - files[-1].first_row:,}" if files[-1].first_row else ""
            text += f"{within} of {files[-1].path}"
        return text + (f" ({self.partition(partition)})" if partition is not None and self.partitioned else "")

    def rounded(self, ticks: float, *, down: bool = False) -> Duration:
        """Round up, or `down`, to a duration of at most two significant digits."""
        return in_two_digits(max(int(ticks), 1) * self.timing.tick, down=down)

    # These methods attribute rows to keys, partitions and files.

    def key_counts(self, sample: Sample) -> Iterator[tuple[tuple[Any, ...], int]]:
        """Yield each key of a sample with its number of rows, commonest first."""
        names = [f"key{number}" for number in range(len(self.job.key))]
        counts = pa.table(sample.keys, names).group_by(names, use_threads=False).aggregate([([], "count_all")])
        for position in np.argsort(-counts["count_all"].to_numpy(), kind="stable"):
            yield tuple(python_value(counts[name][position]) for name in names), counts["count_all"][position].as_py()

    def key(self, values: tuple[Any, ...]) -> str:
        return f"key {spelled(values[0])}" if len(values) == 1 else f"key ({', '.join(map(spelled, values))})"

    def blame(self, rows: Sample) -> str | None:
        """Name up to three keys, partitions or files that have most of these rows, and far more than their share."""
        found = []
        for groups in (self._by_key(rows), self._by_partition(rows), self._by_file(rows)):
            names, theirs, usual = [], 0.0, 0.0
            for name, share, usual_share in groups:
                names.append(name)
                theirs, usual = theirs + share, usual + usual_share
                if theirs >= 0.8 or len(names) == 3:
                    break
            if theirs >= 0.8 and usual <= 0.7 * theirs:
                found.append((usual, " and ".join(names)))
        return min(found)[1] if found else None

    def is_of_few_keys(self, rows: Sample) -> bool:
        """Return whether most of these rows belong to a few keys that have a clearly smaller share of the whole log."""
        if not self.job.key or rows.total < _LEAST_TO_BLAME:
            return False
        everyone = dict(self.key_counts(self.seen.sample))
        worst = [(values, count) for values, count in self.key_counts(rows) if count >= 5][: len(everyone) // 4 + 1]
        usual = sum(everyone.get(values, 0) for values, _ in worst) / self.seen.sample.size
        theirs = sum(count for _, count in worst) / rows.size
        return theirs >= 0.8 and usual <= 0.7 * theirs

    def _by_key(self, rows: Sample) -> Iterator[tuple[str, float, float]]:
        """Yield each key's name, its share of `rows` and its share of the log, commonest in `rows` first."""
        if self.job.key:
            for values, count in self.key_counts(rows):
                # Only a common key has a share worth knowing.
                yield self.key(values), count / rows.size, self._common_keys.get(values, 0.0)

    @cached_property
    def _common_keys(self) -> dict[tuple[Any, ...], float]:
        sample = self.seen.sample
        return {values: count / sample.size for values, count in islice(self.key_counts(sample), 50)}

    def _by_partition(self, rows: Sample) -> Iterator[tuple[str, float, float]]:
        if self.partitioned:
            counts = np.bincount(rows["partition"])
            for number in np.argsort(-counts):
                yield self.partition(number), counts[number] / counts.sum(), self.partition_rows[number] / self.rows

    def _by_file(self, rows: Sample) -> Iterator[tuple[str, float, float]]:
        files = self.seen.files
        if files:
            starts = np.array([file.first_row for file in files])
            counts = np.bincount(starts.searchsorted(rows["row"], "right") - 1)
            sizes = np.diff(starts, append=self.stats.rows)
            for number in np.argsort(-counts):
                yield f"the file {files[number].path}", counts[number] / counts.sum(), sizes[number] / self.stats.rows


def _resized(values: NDArray[Any], count: int) -> NDArray[Any]:
    """Cut or zero-pad a kernel's array to `count` partitions. After an empty log, the array always has one."""
    return np.concatenate([values[:count], np.zeros(max(count - len(values), 0), values.dtype)])


def python_value(value: Scalar) -> Any:
    try:
        return value.as_py()
    except (OverflowError, ValueError):  # The time is outside the range of `datetime`.
        return value.value  # type: ignore[attr-defined]
