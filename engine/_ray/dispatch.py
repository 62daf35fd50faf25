"""Reads one bundle, and makes a parcel of it for each owner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.rows import join_batches, take_rows
from engine._exec.disk.backlog import DescribeLate, plain_batch
from engine._graph.contract import KeyedRows, LateRows
from engine._graph.edge import steps_among
from engine._graph.segment import Segment
from engine._graph.tables import TableRows
from engine._plan.timing import UNSET
from engine._ray.blueprint import GraphBlueprint
from engine._ray.bundles import Bundle
from engine._ray.combine import Combiner, are_ahead, positions_of
from engine._ray.parcels import Parcel
from engine._ray.prefix import BundleStart, has_summary
from engine._ray.staging import Staging
from engine._run.counts import NOTHING, Counts
from engine._run.intake import Intake
from engine._run.outlook import Stops
from engine._run.set_aside import late_rows, rejected_rows
from engine._run.steps import NO_STEPS, POSITION, WATERMARK, Steps
from engine._run.time_by_key import time_of
from engine._write.tables import Staged

_UNSCANNED_ROW_BYTES = 24


@dataclass(frozen=True)
class Receipt:
    """What the driver is told of a bundle."""

    log: int
    counts: Counts
    files: dict[str, int]
    """The rows of each input file."""
    size: int
    """The bundle's share of `Source.size`."""
    staged: Staged
    time: dict[str, int]
    """The scanner's numbers after the bundle."""
    sent: int
    """The bytes of the bundle's parcels."""
    held: int
    """The bytes of the pool's memory that the bundle takes until its round ends."""


def dispatch(
    blueprint: GraphBlueprint,
    staging: Staging,
    owners: int,
    combines: bool,
    log: int,
    bundle: Bundle,
    stops: Stops | None,
    start: BundleStart,
) -> list[Receipt | Parcel]:
    """Return a receipt for the driver, and then the parcels."""
    graph, query = blueprint.graph(), blueprint.query
    plan, edge, packer = graph.plans[log], graph.edges[log], _Packer(graph.segments[0], log, start.bound, combines)
    intake, files, counts = (
        Intake(plan, time_of(plan).load(start.time), start.rows, start.file_start),
        Counter[str](),
        NOTHING,
    )
    with query.naming(log), staging.writer() as writer:
        for prepared in bundle.batches(plan, stops):
            prepared.given, watermark, rows = intake.time.given(prepared), intake.time.watermark, edge.rows_of(prepared)
            rows, late = edge.admit(rows, scanned := intake.scan(prepared), watermark)
            packer.add(rows, scanned.steps, partial(late_rows, plan, scanned))
            writer.add_table(query.table_name(log, "late"), late_rows(plan, scanned, late))
            writer.add_table(query.table_name(log, "rejected"), rejected_rows(plan, scanned))
            files[str(prepared.chunk.file)] += scanned.counts.rows
            counts += scanned.counts
        staged = writer.take()
    parcels, time = packer.parcels(owners), intake.time.dump().numbers
    if packer.combiner is not None:
        counts += packer.combiner.counts
    sent = sum(parcel.nbytes for parcel in parcels)
    held = sent + sum(piece.held for piece in bundle.pieces)
    if edge.drops_late_rows or not has_summary(plan):
        held += _UNSCANNED_ROW_BYTES * files.total()
    return [Receipt(log, counts, files, sum(piece.size for piece in bundle.pieces), staged, time, sent, held), *parcels]


class _Packer:
    """Sorts scanned rows into those that can be combined, and those that go to their owners as they are.

    Most steps need not travel. An owner must have those that the segment calls visible, and the last one before each
    row that is not beyond the segment's horizon.
    """

    def __init__(self, segment: Segment, log: int, bound: int, combines: bool) -> None:
        self._segment, self._log, self._edge, self._bound = segment, log, segment.edges[log], bound
        self.combiner = Combiner(segment, log) if combines and segment.allows_combining else None
        self._rows: list[pa.RecordBatch] = []
        self._origins: list[pa.RecordBatch] = []
        self._suspects: list[NDArray[np.bool_]] = []
        # Positions count in `_rows`, and the numbers of steps in `_steps`.
        self._steps: list[Steps] = [NO_STEPS]
        self._for_all: list[NDArray[np.intp]] = [np.empty(0, np.intp)]
        self._step_of_row: list[NDArray[np.intp]] = []
        self._row_count = self._step_count = 0

    def add(self, rows: KeyedRows, steps: Steps, describe: DescribeLate) -> None:
        edge, times = self._edge, self._edge.times_of(rows.columns)
        if self.combiner is not None:
            rows = self.combiner.take(rows, steps, self._bound)
        ahead = are_ahead(rows, times, steps, self._bound, partial(self._segment.horizon, self._log))
        behind = positions_of(rows)[~ahead].astype(np.int64)
        watermarks = np.maximum(np.append(UNSET, steps[:, WATERMARK]), self._bound)
        self._bound = int(watermarks[-1])
        # 0 is the step that was in force when the batch began.
        in_force = np.searchsorted(steps[:, POSITION], behind, "right")
        met = (
            watermarks[in_force]
            if rows.batch.marks is None
            else np.maximum(watermarks[in_force], rows.batch.marks[:, 0])
        )
        suspects = times[behind] < edge.late_before(met)

        for_all = self._segment.visible_steps(self._log, steps)
        needed = for_all.copy()
        needed[in_force[in_force > 0] - 1] = True
        kept = np.flatnonzero(needed)
        self._for_all.append(self._step_count + np.flatnonzero(for_all[kept]))
        self._steps.append(steps_among(rows.positions, steps[kept]) + np.array([self._row_count, 0, 0]))

        if count := rows.count_of_rows:
            places = behind if rows.positions is None else np.searchsorted(rows.positions, behind)
            self._rows.append(edge.portable(rows))
            self._step_of_row.append(np.full(count, -1))
            self._step_of_row[-1][places] = self._step_count + np.searchsorted(kept, in_force) - 1
            self._suspects.append(np.zeros(count, np.bool_))
            self._suspects[-1][places] = suspects
            if suspects.any():
                self._origins.append(plain_batch(describe(LateRows(behind[suspects], met[suspects]))))
        self._row_count += count
        self._step_count += len(kept)

    def parcels(self, owners: int) -> list[Parcel]:
        steps, for_all = np.concatenate(self._steps), np.concatenate(self._for_all)
        shares: Sequence[Sequence[TableRows]] = [()] * owners if self.combiner is None else self.combiner.shares(owners)
        parcels = [Parcel(self._log, steps[for_all] * np.array([0, 1, 1]), combined) for combined in shares]
        if not self._rows:
            return parcels
        rows, step_of_row = join_batches(self._rows), np.concatenate(self._step_of_row)
        self._rows, is_suspect = [], np.concatenate(self._suspects)
        all_suspects, suspect_rows = np.flatnonzero(is_suspect), join_batches(self._origins) if self._origins else None
        for owner, positions in enumerate(_core.route(self._edge.keys_of(rows), owners)):
            if not len(positions):
                continue
            wanted = step_of_row[positions]
            own_steps = steps_among(positions, steps[np.union1d(for_all, wanted[wanted >= 0])])
            parcel = replace(parcels[owner], steps=own_steps, rows=take_rows(rows, pa.array(positions)))
            if suspect_rows is not None and len(suspects := np.flatnonzero(is_suspect[positions])):
                picks = np.searchsorted(all_suspects, positions[suspects])
                parcel = replace(parcel, suspects=suspects, origins=take_rows(suspect_rows, pa.array(picks)))
            parcels[owner] = parcel
        return parcels
