"""Takes a whole log through a job."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter
from typing import TypeAlias

from engine._errors import changing_state, within_memory
from engine._plan.widening import WiderTypes
from engine._run.driver import caught_up, drive, drive_one
from engine._run.intake import FINISH, Move, Scanned
from engine._run.log import Log, needs_outlook
from engine._run.prepare import Prepared
from engine._run.program import Part, Phase
from engine._run.progress import report
from engine._run.reading import Remaining
from engine._run.resources import Resources, memory_advice
from engine._run.results import Result
from engine._run.runtime import Runtime
from engine._run.spill.runtime import runtime_for
from engine._run.unattended import warn_if_nothing_fires, warn_of_late_rows
from engine._run.widening import widened_runtime
from engine._sources.contract import Piece
from engine._sources.opening import is_followed
from engine._spec.options import Options

Turns: TypeAlias = Generator[tuple[Scanned, Result, Phase], None, None]


def replay(job: Options, source: object, resources: Resources) -> Iterator[Result]:
    """What `Job.replay` gives. A source that cannot be opened fails here, and not at the first result."""
    if is_followed(source):
        warn_if_nothing_fires(job)
    with within_memory(memory_advice(job, resources)), resources.closed_on_failure():
        log = Log(job, source, resources)
        return _results(Replay(log, runtime_for(log.plan, resources)))


def _results(run: "Replay") -> Iterator[Result]:
    with closing(run.runtime.resources), closing(run), within_memory(run.memory_advice):
        for turns in (run.read(), run.finish()):
            with closing(turns):
                yield from (result for _, result, _ in turns)
    warn_of_late_rows(run.log.plan.job.watermark, run.runtime.stats)


@dataclass
class Replay:
    """A log and the runtime that takes it. Where the log's types widen, another runtime takes over."""

    log: Log
    runtime: Runtime

    @property
    def memory_advice(self) -> str:
        return memory_advice(self.log.plan.job, self.runtime.resources)

    def read(
        self, pieces: Callable[[], Iterator[Piece]] | None = None, pause: Callable[[Scanned], bool] | None = None
    ) -> Turns:
        """Every row of the log, or of `pieces`, which is called once for each pass."""
        remaining = Remaining(self.log.source, pieces or self.log.pieces)
        while True:
            rows_before = self.runtime.intake.rows
            try:
                yield from self.read_in_planned_types(remaining.pieces, pause)
                return
            except WiderTypes as wider:
                remaining.resume_at(wider, self.runtime.intake.rows - rows_before)
                with closing(self.runtime) as narrower:
                    self.runtime = widened_runtime(narrower, self.log.widen(wider))

    def read_in_planned_types(
        self, pieces: Callable[[], Iterator[Piece]], pause: Callable[[Scanned], bool] | None = None
    ) -> Turns:
        """Yield the results of the pieces. Raises `WiderTypes` after those of the last rows that fit the plan."""
        log, runtime = self.log, self.runtime
        runtime.time.declare(log.known_partitions)
        log.courses, outlook = runtime.courses, None
        if needs_outlook(log.plan.job):
            outlook = log.look_ahead(pieces())
            runtime.time.declare(outlook.partitions)
        parts = map(self._made_ready, log.parts(log.plan, pieces(), outlook))
        with closing(drive(runtime, parts, runtime.resources.threads, log.may_read_ahead(log.plan), pause)) as turns:
            for work, result, phase in caught_up(turns, runtime.catch_up):
                report(None if work.prepared is None else work.prepared.fraction, result.stats, runtime, log.source.lag)
                yield work, result, phase

    def _made_ready(self, part: Part[Prepared]) -> Part[Prepared | Move]:
        began = perf_counter()
        for prepared in map(self.runtime.ready, part):
            spent = perf_counter() - began
            self.runtime.reading_seconds += spent
            yield prepared
            began = perf_counter()

    def close(self) -> None:
        self.runtime.close()

    def finish(self) -> Turns:
        """Fire all that is left."""
        with changing_state(self.memory_advice):
            yield from drive_one(self.runtime, FINISH, self.runtime.resources.threads)
        report(1.0, self.runtime.stats, self.runtime)
