"""Takes a whole source through a job."""

import itertools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from time import perf_counter

import pyarrow as pa

from engine._errors import FloodmarkError, JobError, StateError
from engine._plan.inputs import needs_of
from engine._plan.plan import Plan
from engine._run.feeds import Part, Position, Survey, parts_of
from engine._run.pipeline import Pause, Pipeline, Step, run_in_turn
from engine._run.prepare import Prepared, Preparer
from engine._run.progress import Progress, report
from engine._run.reorder import Aligned, ByArrival
from engine._run.resources import Resources
from engine._run.results import Result
from engine._run.runtime import Runtime
from engine._sources.contract import Chunk, Piece, Source
from engine._sources.opening import open_source
from engine._spec.options import Options
from engine._spec.watermarks import Hindsight


def options_that_look_ahead(job: Options) -> list[str]:
    """Those that need a source that can be read twice."""
    used = {
        "hindsight()": isinstance(job.watermark, Hindsight),
        "known_partitions='scan'": job.known_partitions == "scan",
        "order='arrival'": job.order == "arrival",
        "align": job.align is not None,
    }
    return [name for name, is_used in used.items() if is_used]


@contextmanager
def changing_state() -> Iterator[None]:
    """What goes wrong in here that is not one of our errors is a StateError."""
    try:
        yield
    except FloodmarkError:
        raise
    except Exception as error:
        raise state_error(error) from error


def state_error(error: BaseException) -> StateError:
    if isinstance(error, MemoryError):
        return StateError("The machine ran out of memory. Set memory_limit to learn what grows, or use a watermark.")
    return StateError(f"The stream failed after its state had changed: {type(error).__name__}: {error}")


class Begun(Piece):
    """A piece whose chunks are under way, such as one whose first has been read to plan from."""

    def __init__(self, piece: Piece, chunks: Iterator[Chunk]) -> None:
        self.file, self.index, self.rows, self.size = piece.file, piece.index, piece.rows, piece.size
        self._chunks = chunks

    def chunks(self) -> Iterator[Chunk]:
        return self._chunks


class Log:
    """An opened source with its plan, in the order in which the job reads it."""

    def __init__(self, job: Options, source: object, threads: int, plan: Plan | None = None) -> None:
        self.source: Source = open_source(source, needs_of(job, threads))
        for name in options_that_look_ahead(job):
            if name == "align" and not (self.source.files and self.source.rereadable):
                raise JobError("align reads files side by side, and this source is not files. Remove align.")
            if not self.source.rereadable:
                raise JobError(
                    f"{name} reads the source twice, and this one can be read only once. "
                    "Save it to a file, or collect it into a table."
                )
        self._unread: Iterator[Piece] | None = None
        self.plan = plan or self._make_plan(job)
        self.reordered: Aligned | ByArrival | None = None
        if job.align is not None:
            self.reordered = Aligned(self.plan, self.source)
        elif job.order == "arrival":
            self.reordered = ByArrival(self.plan, self.source)

    def _make_plan(self, job: Options) -> Plan:
        if self.source.schema is None:
            return Plan.blank(job)
        pieces, sample = self.source.pieces(), None
        begun: list[Piece] = []  # Empty pieces too: every reading must give the same pieces.
        for piece in pieces:
            chunks = piece.chunks()
            first = next((chunk for chunk in chunks if chunk.batch.num_rows), None)
            begun.append(Begun(piece, itertools.chain([] if first is None else [first], chunks)))
            if first is not None:
                sample = first.batch
                break
        self._unread = itertools.chain(begun, pieces)
        return self._plan_from(job, sample)

    def _plan_from(self, job: Options, sample: pa.RecordBatch | None) -> Plan:
        return Plan(job, self.source.schema, sample, from_files=bool(self.source.files))

    def pieces(self) -> Iterator[Piece]:
        unread, self._unread = self._unread, None
        return self.reordered.pieces() if self.reordered else unread or self.source.pieces()


class Replay:
    """Iterating gives a result for each batch, and one for the end of the input."""

    def __init__(self, log: Log, runtime: Runtime) -> None:
        self.log, self.runtime = log, runtime

    @classmethod
    def open(cls, job: Options, source: object, resources: Resources) -> "Replay":
        log = Log(job, source, resources.threads)
        return cls(log, Runtime(log.plan, resources))

    def parts(self, pieces: Callable[[], Iterator[Piece]] | None = None) -> Iterator[Part]:
        """Makes the first pass, if the job needs one."""
        job, pieces, timekeeper = self.log.plan.job, pieces or self.log.pieces, self.runtime.timekeeper
        if isinstance(self.log.reordered, Aligned):
            timekeeper.declare(self.log.reordered.files)
        hindsight, survey = isinstance(job.watermark, Hindsight), Survey()
        if hindsight or job.known_partitions == "scan":
            for number, part in enumerate(parts_of(pieces(), Preparer(self.log.plan).prepare)):
                for position, prepared in part():
                    survey.note(number, position, prepared)
                    if job.known_partitions == "scan" and prepared.partitions is not None:
                        timekeeper.declare(prepared.partitions)
        parts = parts_of(pieces(), self.runtime.prepare)
        return survey.with_hindsight(parts) if hindsight else parts

    def steps(self, parts: Iterator[Part], pause: Pause | None = None) -> Generator[Step, None, None]:
        """Closing the generator stops its threads."""
        size = self.log.source.size if not isinstance(self.log.reordered, Aligned) else None
        for step in self._steps((partial(self._timed, part) for part in parts), pause):
            report(
                Progress(min(step.position.size_before / size, 1) if size else None, step.result.stats, self.runtime)
            )
            yield step

    def _timed(self, part: Part) -> Iterator[tuple[Position, Prepared]]:
        batches = part()
        while True:
            began = perf_counter()
            batch = next(batches, None)
            spent = perf_counter() - began
            self.runtime.reading_seconds += spent
            if batch is None:
                return
            yield batch

    def _steps(self, parts: Iterator[Part], pause: Pause | None) -> Iterator[Step]:
        runtime, threads = self.runtime, self.runtime.resources.threads
        if threads == 1:
            yield from run_in_turn(runtime, parts, pause)
        elif not self.log.source.rereadable:
            with ThreadPoolExecutor(threads - 1, "floodmark") as executor:
                yield from run_in_turn(runtime, parts, pause, executor)
        else:
            while not runtime.plan.decided and (part := next(parts, None)):
                yield from run_in_turn(runtime, iter([part]), pause)
            yield from Pipeline(runtime, parts, pause)

    def finish(self) -> Result:
        """Fire all that is left."""
        runtime = self.runtime
        with changing_state(), ThreadPoolExecutor(max(len(runtime.shards) - 1, 1), "floodmark") as executor:
            try:
                result = runtime.process(runtime.move_watermark(), executor)
            finally:
                runtime.stopping = True
        report(Progress(1.0, result.stats, runtime))
        return result

    def __iter__(self) -> Generator[Result, None, None]:
        steps = self.steps(self.parts())
        try:
            for step in steps:
                yield step.result
            yield self.finish()
        finally:
            steps.close()
            self.runtime.close()
