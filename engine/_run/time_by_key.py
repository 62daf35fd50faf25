"""Tracks a watermark for each key, under `watermark_per="key"`."""

from typing import Self

import numpy as np

from engine import _core
from engine._arrow.arrays import int64_array, numbers_of, pooled_int64s
from engine._arrow.types import Array
from engine._kernels.watermarks.scanner import Scanner
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._plan.values import Values
from engine._run.steps import NO_STEPS, Steps
from engine._run.time import PartitionStates, SavedTime, Time
from engine._spec.watermarks import BehindClock, Strategy

_ROWS_BETWEEN_SWEEPS = 1 << 14


class TimeByKey(Time):
    """Treats each key as a partition. `watermark` is the lower bound that `max_hold` sets for all the keys."""

    _rows = 0

    @property
    def _name_types(self) -> list[Values]:
        return self._plan.keys

    @property
    def _max_hold(self) -> int:
        return 0 if isinstance(self._strategy, BehindClock) else super()._max_hold

    def _new_scanner(self) -> Scanner:
        scanner = super()._new_scanner()
        scanner.by_key = True
        return scanner

    @property
    def cause_of_size(self) -> str:
        return f"the watermarks of {self.partition_count:,} keys. A shorter max_hold lets quiet ones be forgotten"

    def leave_out_clock_steps(self) -> None:
        """Keep every step, because a key's watermark moves between the steps of the lower bound."""

    def _scan_rows(self, batch: _core.Batch, given: Array | None) -> Steps:
        """Scan rows, and forget quiet keys at fixed row counts, so that results do not depend on the batching."""
        batch.marks, start, steps = pooled_int64s(2 * batch.rows).reshape(-1, 2), 0, [NO_STEPS]
        while start < batch.rows:
            stop = min(start + self._rows_per_sweep - self._rows % self._rows_per_sweep, batch.rows)
            steps.append(_core.scan(self._scanner, batch, given, start, stop))
            self._rows, start = self._rows + stop - start, stop
            if self._rows % self._rows_per_sweep == 0:
                self._forget_quiet_keys()
        return np.concatenate(steps)

    @property
    def _rows_per_sweep(self) -> int:
        return END if self._max_hold == END else max(1 << self.partition_count.bit_length(), _ROWS_BETWEEN_SWEEPS)

    def _forget_quiet_keys(self) -> None:
        scanner, count = self._scanner, self.partition_count
        floor = self.watermark if scanner.ceiling > self.watermark else END
        kept = scanner.partitions.newer_than(max(self.clock - self._max_hold, UNSET), floor)
        if 4 * len(kept) < 3 * count:
            estimates, generator = scanner.generator.save(count), self._new_generator()
            generator.load(None if estimates is None else estimates.take(int64_array(kept)))
            scanner.keep_keys(kept, generator)

    def partitions(self) -> PartitionStates:
        states = super().partitions()
        published = self._scanner.save_published()
        marks = states.marks if published is None else np.minimum(states.marks, published)
        return states._replace(marks=np.maximum(marks, self.watermark))

    def dump(self) -> SavedTime:
        numbers, partitions = super().dump()
        if (published := self._scanner.save_published()) is not None:
            partitions = partitions.append_column("published", int64_array(published))
        return SavedTime(numbers | {"rows": self._rows}, partitions)

    def load(self, saved: SavedTime) -> Self:
        self._rows = max(saved.numbers["rows"], 0)
        super().load(saved)
        if "published" in saved.partitions.schema.names:
            self._scanner.load_published(numbers_of(saved.partitions["published"], np.int64))
        return self


def time_of(plan: Plan, strategy: Strategy | None = None) -> Time:
    return (TimeByKey if plan.is_by_key else Time)(plan, strategy)
