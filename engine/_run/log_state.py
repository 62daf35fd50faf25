"""What a run keeps of one log: its plan, its time and its counts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

from engine._errors import FloodmarkError, InputError
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._plan.widening import WiderTypes
from engine._run.counts import NOTHING, Counts
from engine._run.intake import Advance, Intake, move_of
from engine._run.repeats import ClockChangeState, empty_clock_changes
from engine._run.steps import Moment
from engine._run.time import Time
from engine._run.time_by_key import time_of
from engine._run.widening import widened_clock_changes, widened_time
from engine._spec.options import Options

Provisional: TypeAlias = Literal["declared", "guessed"]
"""Where the types of a plan that has seen no row came from: `start(schema=...)`, or an empty frame."""


@dataclass
class LogState:
    job: Options
    plan: Plan
    time: Time
    counts: Counts = NOTHING
    """The counts of the rows whose results have been given. Later rows may have been scanned already."""
    clock_changes: ClockChangeState | None = None
    is_typed: bool = True
    """False for a log that has shown no types. Its plan is then a blank one, and only its moves of time are real."""
    provisional: Provisional | None = None
    advances: Sequence[Advance] = ()
    """The moves of time so far, while the plan may yet give way to another on which they are made again."""

    def __post_init__(self) -> None:
        self.intake, self.status = Intake(self.plan, self.time, self.counts.rows), self.time.status()
        if self.clock_changes is None:
            self.clock_changes = empty_clock_changes(self.plan)

    @classmethod
    def begin(
        cls, job: Options, plan: Plan | None, advances: Sequence[Advance] = (), provisional: Provisional | None = None
    ) -> Self:
        """Return a log that has had no row."""
        known = plan or Plan.blank(job, zoned=any(at.zoned for _, at in advances))
        log = cls(job, known, time_of(known), is_typed=plan is not None, provisional=provisional, advances=advances)
        for advance in advances:
            log.status = log.intake.scan(move_of(known, advance)).status
        return log

    @property
    def reached(self) -> Moment:
        return self.time.watermark, self.time.clock

    def under(self, plan: Plan) -> Self:
        """Return a log that goes on from this one under a wider plan. This one stays as it was."""
        return self if plan is self.plan else self.copy(plan)

    def copy(self, plan: Plan | None = None) -> Self:
        """Return a log that shares no state with this one, under its own plan or a wider one."""
        plan = plan or self.plan
        time = time_of(plan).load(widened_time(self.plan, plan, self.time.dump()))
        if self.time.watermark == END:
            time.advance_watermark(END)
        log = replace(
            self, plan=plan, time=time, clock_changes=widened_clock_changes(self.plan, plan, self.clock_changes)
        )
        log.intake.file_start = self.intake.file_start
        return log


@contextmanager
def naming_log(number: int, phrase: str) -> Iterator[None]:
    """Make an error in the block begin with a phrase that says which log it comes from, unless that is empty."""
    try:
        yield
    except WiderTypes as wider:
        wider.side = number
        raise
    except FloodmarkError as error:
        if phrase:
            error.args = (f"{phrase}: {error}",)
        raise


def has_grown(name: str) -> InputError:
    return InputError(
        f"The {name} log had ended when the checkpoint was made, and now has more rows. "
        "Repeat the call with the files that it had; to add files later, use finish=False (--no-finish)."
    )
