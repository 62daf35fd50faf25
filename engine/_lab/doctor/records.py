"""Summarises the batches for the doctor, in memory that is bounded except for one `FileSpan` a file."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, python_values
from engine._arrow.rows import take
from engine._arrow.types import Array
from engine._plan.timing import END, Timing
from engine._run.checks import BROKEN, REASONS

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def halvings(count: int, most: int) -> int:
    """Return how often `count` must be halved to be at most `most`."""
    return (max(count - 1, 0) // most).bit_length()


class SampledRows(NamedTuple):
    """The columns of some sampled rows. An Arrow table for each batch would cost more than the sampling."""

    numbers: dict[str, NDArray[Any]]
    keys: list[Array]


class Sample:
    """A sample holds evenly spread rows, and is the same however they are batched.

    Each row's number is hashed to 64 bits, and the row is kept while that hash is below a falling threshold.
    """

    def __init__(self, most: int) -> None:
        self._most, self._halved = most, 0
        self._parts: list[SampledRows] = []
        self.total = 0

    def offer(self, count: int) -> int:
        """Count `count` more rows, drop any that no longer fit, and return the highest hash that is still kept."""
        self.total += count
        halved = halvings(self.total, self._most)
        highest = 2**64 - 1 >> halved
        if halved > self._halved and self._parts:
            numbers, keys = self._whole()
            kept = np.flatnonzero(numbers["row_hash"] <= highest)
            numbers = {name: column[kept] for name, column in numbers.items()}
            self._parts = [SampledRows(numbers, [take(key, int64_array(kept)) for key in keys])]
        self._halved = halved
        return highest

    def add(self, rows: SampledRows) -> None:
        self._parts.append(rows)

    def draw(self, positions: Int64s, describe: Callable[[Int64s, Any], SampledRows]) -> None:
        """Offer the rows at `positions`, and store `describe(positions, hashes)` of those that are kept."""
        hashes = np.arange(self.total, self.total + len(positions), dtype=np.uint64) * _GOLDEN
        kept = hashes <= self.offer(len(positions))
        if kept.any():
            self.add(describe(positions[kept], hashes[kept]))

    def _whole(self) -> SampledRows:
        if len(self._parts) > 1:
            numbers, keys = zip(*self._parts, strict=True)
            joined = {name: np.concatenate([each[name] for each in numbers]) for name in numbers[0]}
            self._parts = [SampledRows(joined, list(map(pa.concat_arrays, zip(*keys, strict=True))))]
        return self._parts[0]

    @property
    def size(self) -> int:
        """Return the number of rows that are kept."""
        return len(self["row"])

    @property
    def keys(self) -> list[Array]:
        return self._whole().keys

    def __getitem__(self, name: str) -> Int64s:
        return self._whole().numbers[name] if self._parts else np.empty(0, np.int64)


class TimeSeries:
    """A series samples the watermarks at evenly spaced rows, called moments, and the state's size after batches."""

    MOST = 1024
    CHARTED_PARTITIONS = 1024

    def __init__(self) -> None:
        self.stride = 1
        self._parts: list[tuple[NDArray[np.void], Int64s, Int64s]] = []
        self.states: list[tuple[int, int, int]] = []
        """Each entry holds the clock, the rows so far, and the bytes of state."""
        self.most_bytes = self.most_windows = self._batches = 0

    def widen(self, rows: int) -> None:
        """Lengthen the stride and drop moments, so that a log of `rows` rows has at most `MOST` of them."""
        stride = 1 << halvings(rows, self.MOST)
        if stride > self.stride and self._parts:
            moments, marks, late = self.joined()
            kept = moments["row"] % stride == 0
            self._parts = [(moments[kept], marks[kept], late[kept])]
        self.stride = stride

    def add(self, moments: NDArray[np.void], marks: Int64s, late: Int64s) -> None:
        if len(moments):
            self._parts.append((moments, marks, late))

    def add_state(self, clock: int, rows: int, size: int, windows: int) -> None:
        self.most_bytes, self.most_windows = max(self.most_bytes, size), max(self.most_windows, windows)
        self._batches += 1
        if self._batches % (1 << halvings(self._batches, self.MOST)) == 0:
            self.states.append((clock, rows, size))
        if len(self.states) > 2 * self.MOST:
            del self.states[1::2]

    def joined(self) -> tuple[NDArray[np.void], Int64s, Int64s]:
        """Return the moments, the partitions' watermarks at each, and the late rows up to each."""
        moments, marks, late = zip(*self._parts, strict=True)
        wide = np.full((sum(map(len, marks)), max(each.shape[1] for each in marks)), -END - 1, np.int64)
        row = 0
        for each in marks:
            wide[row : row + len(each), : each.shape[1]] = each
            row += len(each)
        plain = np.concatenate([each.view(np.int64) for each in moments])
        return plain.view(moments[0].dtype), wide, np.concatenate(late)


class WindowCounts:
    """This class counts rows by window end, over all keys. Past a limit, it keeps only the latest or fullest ends."""

    _MOST = 1 << 15

    def __init__(self, *, keep_fullest: bool) -> None:
        self._keep_fullest = keep_fullest
        self._parts: list[tuple[Int64s, Int64s]] = [(np.empty(0, np.int64), np.empty(0, np.int64))]
        self._size = 0
        self.complete = True

    def add(self, ends: Int64s, counts: Int64s, spare: Callable[[], Int64s] | None = None) -> None:
        """Add row counts for these window ends. The ends that `spare` returns are never dropped."""
        self._parts.append(_sum_runs(ends, counts))
        self._size += len(self._parts[-1][0]) + 16
        if self._size > 4 * self._MOST:
            ends, counts = self.totals()
            kept = np.zeros(len(ends), np.bool_) if spare is None else np.isin(ends, spare())
            kept[np.argsort(counts if self._keep_fullest else ends, kind="stable")[-self._MOST :]] = True
            self.complete &= bool(kept.all())
            self._parts, self._size = [(ends[kept], counts[kept])], int(kept.sum()) // 2

    def totals(self) -> tuple[Int64s, Int64s]:
        ends, counts = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(ends, kind="stable")
        return _sum_runs(ends[order], counts[order])


def _sum_runs(values: Int64s, counts: Int64s) -> tuple[Int64s, Int64s]:
    if not len(values):
        return values, counts
    starts = np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1])
    return values[starts], np.add.reduceat(counts, starts)


@dataclass
class TimeBand:
    kind: str
    scale: int = 0
    """For the kind "scaled", times are off by this power of 1,000 if they belong in this century."""
    rows: int = 0
    first_row: int = 0
    first_time: int = 0


class TimeBands:
    """This class counts rows by bands of event time, such as zero, 1970, modern, or modern in the wrong unit."""

    _YEAR_1971, _YEAR_1990, _YEAR_2000, _YEAR_2100 = 31_536_000, 631_152_000, 946_684_800, 4_102_444_800

    def __init__(self, timing: Timing) -> None:
        def ticks(seconds: int, scale: int = 0) -> int:
            return int(min(max(seconds * 1000 ** (3 + scale) // timing.tick, 1), END))

        bands = [(0, TimeBand("zero")), (1, TimeBand("1970"))]
        for scale in (-3, -2, -1, 1, 2, 3):
            if scale == 1:
                bands += [(ticks(self._YEAR_1971), TimeBand("old")), (ticks(self._YEAR_1990), TimeBand("modern"))]
                bands.append((ticks(self._YEAR_2100), TimeBand("far")))
            bands.append((ticks(self._YEAR_2000, scale), TimeBand("scaled", scale)))
            bands.append((ticks(self._YEAR_2100, scale), TimeBand("1970" if scale < 0 else "far")))
        self.all = [TimeBand("negative"), *(band for _, band in bands)]
        self._starts = np.array([start for start, _ in bands], np.int64)
        self.modern_from, self.modern_until = ticks(self._YEAR_1990), ticks(self._YEAR_2100)

    def add(self, times: Int64s, lowest: int, highest: int, row_of: Callable[[int], int]) -> None:
        first, last = self._starts.searchsorted([lowest, highest], "right")
        if first == last:
            self._count(self.all[first], len(times), row_of(0), int(times[0]))
            return
        odd = np.flatnonzero((times < self.modern_from) | (times >= self.modern_until))
        self.of("modern")[0].rows += len(times) - len(odd)
        found = np.unique(self._starts.searchsorted(times[odd], "right"), return_index=True, return_counts=True)
        for index, at, count in zip(*found, strict=True):
            self._count(self.all[index], int(count), row_of(odd[at]), int(times[odd[at]]))

    def _count(self, band: TimeBand, rows: int, row: int, time: int) -> None:
        if not band.rows:
            band.first_row, band.first_time = row, time
        band.rows += rows

    def of(self, *kinds: str) -> list[TimeBand]:
        return [band for band in self.all if band.kind in kinds]

    def rows(self, *kinds: str) -> int:
        return sum(band.rows for band in self.of(*kinds))


@dataclass
class FileSpan:
    """A file's first and last times are each the median of a few rows, so that one outlier moves neither."""

    path: str
    first_row: int
    begins: int | None = None
    ends: int | None = None

    def add(self, times: Int64s) -> None:
        few = min(max(len(times) // 8, 1), 63)
        if self.begins is None:
            self.begins = int(np.sort(times[:few])[few // 2])
        self.ends = int(np.sort(times[-few:])[few // 2])


class Rejections:
    _EXAMPLES = 256

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, pa.Table] = {}
        """Each reason has example rows, spread evenly over the first batch that had any."""

    def add(self, rejected: pa.Table) -> None:
        for each in python_values(rejected["_reason"].value_counts()):
            reason = each["values"] if each["values"] in REASONS else REASONS[BROKEN]
            self.counts[reason] += each["counts"]
            if reason not in self.examples:
                rows = np.flatnonzero(rejected["_reason"].to_numpy() == each["values"])
                self.examples[reason] = pa.concat_tables(
                    rejected.slice(row, 1) for row in rows[:: -(-len(rows) // self._EXAMPLES)]
                )
