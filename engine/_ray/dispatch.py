"""Reads one bundle, and makes a parcel of it for each owner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import numbers_of
from engine._arrow.rows import join_batches, plain, take_rows
from engine._plan.plan import Plan
from engine._plan.timing import UNSET
from engine._ray.blueprint import Blueprint
from engine._ray.bundles import Bundle
from engine._ray.combine import Combiner, can_combine
from engine._ray.parcels import Parcel
from engine._ray.prefix import BundleStart, has_summary
from engine._ray.staging import Staging
from engine._run.codebooks import Codebooks
from engine._run.counts import NOTHING, Counts
from engine._run.intake import Intake, Scanned
from engine._run.outlook import Stops
from engine._run.portable import batch_of, columns_of, visible_steps
from engine._run.prepare import Prepared
from engine._run.set_aside import origins, rejected_rows
from engine._run.stages.contract import Dumps
from engine._run.steps import NO_STEPS, POSITION, WATERMARK, Steps
from engine._run.time_by_key import time_of
from engine._write.tables import Staged

_UNSCANNED_ROW_BYTES = 24


@dataclass(frozen=True)
class Receipt:
    """What the driver is told of a bundle."""

    counts: Counts
    """What it adds to the stats."""
    files: dict[str, int]
    """The rows of each input file."""
    size: int
    """Its share of `Source.size`."""
    staged: Staged
    time: dict[str, int]
    """The scanner's numbers after it."""
    sent: int
    """Bytes of parcels."""
    held: int
    """Bytes of the pool's memory that it takes until its round ends."""


def dispatch(
    blueprint: Blueprint,
    staging: Staging,
    owners: int,
    bundle: Bundle,
    stops: Stops | None,
    start: BundleStart,
    combines: bool,
) -> list[Receipt | Parcel]:
    """A receipt for the driver, and then the parcels."""
    plan = blueprint.plan()
    intake, codebooks = Intake(plan, time_of(plan).load(start.time), start.rows, start.file_start), Codebooks(plan.job)
    packer, files, counts = _Packer(plan, start.bound, combines), Counter[str](), NOTHING
    with staging.writer() as writer:
        for prepared in bundle.batches(plan, stops):
            prepared.given = intake.time.given(prepared)
            codebooks.add_to(prepared.batch)
            scanned = intake.scan(prepared)
            packer.add(scanned, prepared)
            writer.add_table("rejected", rejected_rows(plan, scanned))
            files[str(prepared.chunk.file)] += scanned.counts.rows
            counts += scanned.counts
        staged = writer.take()
    parcels, time = packer.parcels(owners), intake.time.dump().numbers
    counts += NOTHING if packer.combiner is None else packer.combiner.counts
    sent = sum(parcel.nbytes for parcel in parcels)
    held = sent + sum(piece.held for piece in bundle.pieces)
    held += 0 if has_summary(plan) else _UNSCANNED_ROW_BYTES * files.total()
    return [Receipt(counts, files, sum(piece.size for piece in bundle.pieces), staged, time, sent, held), *parcels]


class _Packer:
    """Sorts scanned rows into those that can be combined, and those that go to their owners as they are.

    Most steps need not travel. An owner must have those at which a window may fire, and the last one before each row
    that is behind the watermark. A row that is ahead of it is treated the same under any lower watermark,
    but for `dedupe` and a watermark for each key, to which every row counts as behind.
    """

    def __init__(self, plan: Plan, bound: int, combines: bool) -> None:
        self._plan, self._bound = plan, bound
        self.combiner = Combiner(self._plan) if combines and can_combine(self._plan) else None
        self._rows: list[pa.RecordBatch] = []
        self._origins: list[pa.RecordBatch] = []
        self._suspects: list[NDArray[np.bool_]] = []
        # Positions count in `_rows`, and the numbers of steps in `_steps`.
        self._steps: list[Steps] = [NO_STEPS]
        self._for_all: list[NDArray[np.intp]] = [np.empty(0, np.intp)]
        self._step_of_row: list[NDArray[np.intp]] = []
        self._row_count = self._step_count = 0

    def add(self, scanned: Scanned, prepared: Prepared) -> None:
        plan, steps = self._plan, scanned.steps
        times = numbers_of(prepared.times.events, np.int64)
        watermarks = np.maximum(np.append(UNSET, steps[:, WATERMARK]), self._bound)
        self._bound = int(watermarks[-1])
        lengths = np.diff(steps[:, POSITION], prepend=0, append=len(times))
        horizons = np.repeat(plan.timing.horizon(watermarks), lengths)
        ahead = (times > horizons) & (not (plan.job.dedupe or plan.is_by_key))
        loose = None if self.combiner is None else np.flatnonzero(~self.combiner.take(prepared, ahead))
        behind = np.flatnonzero(~ahead)
        # 0 is the step that was in force when the batch began.
        in_force = np.searchsorted(steps[:, POSITION], behind, "right")
        own = UNSET if prepared.batch.marks is None else prepared.batch.marks[:, 0]
        suspects = times[behind] < plan.timing.expiry(np.maximum(watermarks[in_force], own))

        for_all = visible_steps(plan, steps)
        needed = for_all.copy()
        needed[in_force[in_force > 0] - 1] = True
        kept = np.flatnonzero(needed)
        self._for_all.append(self._step_count + np.flatnonzero(for_all[kept]))
        self._steps.append(steps[kept])
        if loose is not None:
            self._steps[-1][:, POSITION] = np.searchsorted(loose, steps[kept, POSITION])
        self._steps[-1][:, POSITION] += self._row_count

        if count := len(times) if loose is None else len(loose):
            places = behind if loose is None else np.searchsorted(loose, behind)
            self._rows.append(columns_of(prepared, loose))
            self._step_of_row.append(np.full(count, -1))
            self._step_of_row[-1][places] = self._step_count + np.searchsorted(kept, in_force) - 1
            self._suspects.append(np.zeros(count, np.bool_))
            self._suspects[-1][places] = suspects
            if suspects.any():
                self._origins.append(self._origins_of(scanned, prepared, behind[suspects]))
        self._row_count += count
        self._step_count += len(kept)

    def _origins_of(self, scanned: Scanned, prepared: Prepared, positions: NDArray[np.intp]) -> pa.RecordBatch:
        columns = origins(self._plan, scanned, prepared.in_chunk(positions))
        return pa.record_batch([plain(column) for column in columns], names=self._plan.late_schema.names[:-1])

    def parcels(self, owners: int) -> list[Parcel]:
        steps, for_all = np.concatenate(self._steps), np.concatenate(self._for_all)
        panes: Sequence[Dumps] = [{}] * owners if self.combiner is None else self.combiner.panes(owners)
        bare = Parcel(steps[for_all] * np.array([0, 1, 1]))
        if not self._rows:
            return [replace(bare, combined=each) for each in panes]
        rows, step_of_row = join_batches(self._rows), np.concatenate(self._step_of_row)
        self._rows = []
        is_suspect = np.concatenate(self._suspects)
        all_suspects = np.flatnonzero(is_suspect)
        suspect_rows = join_batches(self._origins) if self._origins else None
        parcels = []
        for positions, own_panes in zip(_core.route(batch_of(self._plan, rows), owners), panes, strict=True):
            parcel = replace(bare, combined=own_panes)
            if len(positions):
                wanted = step_of_row[positions]
                own_steps = steps[np.union1d(for_all, wanted[wanted >= 0])]
                own_steps[:, POSITION] = np.searchsorted(positions, own_steps[:, POSITION].astype(np.int32))
                parcel = replace(parcel, steps=own_steps, rows=rows.take(positions))
            if suspect_rows is not None and len(suspects := np.flatnonzero(is_suspect[positions])):
                picks = np.searchsorted(all_suspects, positions[suspects])
                parcel = replace(parcel, suspects=suspects, origins=take_rows(suspect_rows, pa.array(picks)))
            parcels.append(parcel)
        return parcels
