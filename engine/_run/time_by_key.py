"""Time under `watermark_per="key"`."""

from typing import Any, Self

import numpy as np

from engine import _core
from engine._arrow.arrays import int64_array
from engine._arrow.rows import take_rows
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
    """Its partitions are the keys. Its own watermark is the floor that `max_hold` lays under theirs."""

    _rows = 0
    _disorder: Any = (0, 0)
    """What a scanner that has been replaced had counted."""

    @property
    def _named_by(self) -> list[Values]:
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

    def _scan_rows(self, batch: _core.Batch, given: Array | None) -> Steps:
        """Keys are forgotten at counts of rows, and not between batches: an estimate that is lost can show."""
        batch.marks, start, steps = np.empty((batch.rows, 2), np.int64), 0, [NO_STEPS]
        if self._max_hold == END:
            self._rows += batch.rows
            return _core.scan(self._scanner, batch, given)
        while start < batch.rows:
            stop = min(start + _ROWS_BETWEEN_SWEEPS - self._rows % _ROWS_BETWEEN_SWEEPS, batch.rows)
            steps.append(_core.scan(self._scanner, batch, given, start, stop))
            self._rows, start = self._rows + stop - start, stop
            if self._rows % max(1 << self.partition_count.bit_length(), _ROWS_BETWEEN_SWEEPS) == 0:
                self._forget_quiet_keys()
        return np.concatenate(steps)

    def _forget_quiet_keys(self) -> None:
        proposals, _, last_clocks, _ = self._scanner.partitions.save().T
        is_recent = last_clocks >= max(self.clock - self._max_hold, UNSET)
        kept = np.flatnonzero(is_recent | (np.minimum(proposals, self._scanner.ceiling) > self.watermark))
        if 4 * len(kept) < 3 * len(proposals):
            saved, old, self._scanner = self.dump(), self._scanner, self._new_scanner()
            self._scanner.most_bytes, self._disorder = old.most_bytes, np.add(self._disorder, old.take_disorder())
            self.load(saved._replace(partitions=take_rows(saved.partitions, int64_array(kept))))

    def take_disorder(self) -> tuple[int, int]:
        (out_of_order, backwards), self._disorder = np.add(self._disorder, super().take_disorder()).tolist(), (0, 0)
        return out_of_order, backwards

    def partitions(self) -> PartitionStates:
        states = super().partitions()
        return states._replace(marks=np.maximum(states.marks, self.watermark))

    def dump(self) -> SavedTime:
        numbers, partitions = super().dump()
        return SavedTime(numbers | {"rows": self._rows}, partitions)

    def load(self, saved: SavedTime) -> Self:
        self._rows = max(saved.numbers["rows"], 0)
        return super().load(saved)


def time_of(plan: Plan, strategy: Strategy | None = None) -> Time:
    return (TimeByKey if plan.is_by_key else Time)(plan, strategy)
