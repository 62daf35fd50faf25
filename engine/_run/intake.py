"""The serial part of a run: gives rows their numbers, stops at an invalid one, and takes the rest through time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from engine._arrow.arrays import Int64s
from engine._errors import InputError, JobError
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.counts import NOTHING, Counts
from engine._run.prepare import Prepared
from engine._run.steps import Steps
from engine._run.time import Time
from engine._sources.contract import OFFSET, PARTITION
from engine._spec.quantities import Instant, InstantLike, parse_instant


class Move(NamedTuple):
    """Time that passes with no rows."""

    what: Literal["clock", "watermark"]
    ticks: int
    nbytes: int = 0


FINISH = Move("watermark", END)
Advance: TypeAlias = tuple[Literal["clock", "watermark"], Instant]
"""One move that a call of `Stream.advance` asks for."""


def advances_of(watermark: InstantLike | None, clock: InstantLike | None) -> list[Advance]:
    advances: list[Advance] = []
    if clock is not None:
        advances.append(("clock", parse_instant(clock, "clock")))
    if watermark is not None:
        advances.append(("watermark", parse_instant(watermark, "watermark")))
    if not advances:
        raise JobError("advance needs a time to move to: advance(watermark=t) or advance(clock=t).")
    return advances


def check_advances(plan: Plan, advances: Iterable[Advance]) -> None:
    """Refuse to move time that has no zone to an instant that has one."""
    for what, instant in advances:
        role = "arrival" if what == "clock" and plan.job.arrival else "time"
        plan.timing.check_comparable(role, instant, f"advance({what}=...)")


def move_of(plan: Plan, advance: Advance) -> Move:
    return Move(advance[0], min(plan.timing.instant(advance[1]), END - 1))


@dataclass(slots=True)
class Scanned:
    prepared: Prepared | None
    """The batch, or None for a `Move`."""
    steps: Steps
    first_row: int
    stop_row: int
    counts: Counts
    """The counts that the batch adds, as far as the scan knows."""
    status: dict[str, Any]
    """The result of `Time.status` after the batch."""
    origins: Int64s | None = None
    """If the edge dropped some rows, the position of each of the others among the rows that passed."""


class Intake:
    def __init__(self, plan: Plan, time: Time, rows: int = 0, file_start: tuple[str | None, int] = (None, 0)) -> None:
        """`rows` have come before, and `file_start` is the latest file with the number of its first row."""
        self._plan, self.time, self.rows, self.file_start = plan, time, rows, file_start

    def check(self, prepared: Prepared, rows_ahead: int = 0) -> None:
        """Raise for an invalid row. `rows_ahead` come before this batch, and have not been scanned."""
        if prepared.validation is None or prepared.validation.fault is None:
            return
        (position, cause), chunk = prepared.validation.fault, prepared.chunk
        row, (file_begins, file), within = self.rows + rows_ahead + position, chunk.file_at(position), ""
        if chunk.numbers is not None:
            row = int(chunk.numbers[position])
        if chunk.files is not None:
            file = chunk.files[position].as_py()
        elif file is not None:
            in_file = row - self.file_start[1] if file == self.file_start[0] else position - file_begins
            within = "" if in_file == row else f", which is row {in_file}"
        place = f"row {row}" if file is None else f"row {row}{within} of {file}"
        place += " (counting from 0)"
        if file is None and {PARTITION, OFFSET} <= set(chunk.batch.schema.names):
            place += f", at offset {chunk.batch[OFFSET][position]} of partition {chunk.batch[PARTITION][position]}"
        raise InputError(
            f"In {place}, {cause.rstrip('.')}. "
            "To set such rows aside and go on, use on_invalid='reject' (--on-invalid reject)."
        )

    def scan(self, item: Prepared | Move) -> Scanned:
        time, first_row = self.time, self.rows
        if isinstance(item, Move):
            steps = time.advance_clock(item.ticks) if item.what == "clock" else time.advance_watermark(item.ticks)
            return Scanned(None, steps, first_row, first_row, NOTHING, time.status())
        chunk, validation, judged = item.chunk, item.validation, (0, 0, 0)
        if validation is not None:
            self.check(item)
            judged = len(validation.rejected), validation.filtered, validation.ignored_marks
        file_begins, file = chunk.file_at(chunk.batch.num_rows)
        if file != self.file_start[0]:
            self.file_start = file, first_row + file_begins
        self.rows += chunk.batch.num_rows
        steps = time.scan(item, item.given)
        counts = Counts(self.rows - first_row, *judged, *time.take_disorder())
        return Scanned(item, steps, first_row, self.rows, counts, time.status())
