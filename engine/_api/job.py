"""The ways to run a job."""

from typing import Any

from engine._api.replay import Replay
from engine._api.running import run, write
from engine._api.session import Session
from engine._api.stream import Stream
from engine._display.tables import fields_html
from engine._lowering.job import JobQuery
from engine._run.job_sources import fitted_to
from engine._run.resources import Resources
from engine._run.results import Result, Stats
from engine._sinks.parsing import SinksLike
from engine._sources.locations import FolderLike
from engine._sources.opening import require_end
from engine._spec.options import Options, given_options
from engine._spec.quantities import DurationLike
from engine._write.request import Request


class Job(Options):
    """What to compute from a log. It is immutable, picklable and checked when built.

    Every way to run it takes `threads` (by default, the cores that the process may use) and `memory_limit`
    (a size of state, such as "4GiB", past which the run stops with a `StateError`). With `spill`, a folder, state past
    the limit goes there instead.
    """

    def run(
        self,
        source: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Result:
        """Replay a whole log, and return all that came of it."""
        require_end("run", source)
        resources = Resources.parse(threads, memory_limit, spill).for_one_result()
        return run(JobQuery(fitted_to(self, source)), [source], resources)

    def replay(
        self,
        source: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Replay[Result, Stats]:
        """Replay a log a result at a time. A large firing, as at the end of the input, comes as several results."""
        return Replay(JobQuery(fitted_to(self, source)), [source], (threads, memory_limit, spill))

    def write(
        self,
        source: object,
        out: FolderLike,
        *,
        to: SinksLike | None = None,
        overwrite: bool = False,
        checkpoint: FolderLike | None = None,
        checkpoint_every: int | DurationLike | None = None,
        finish: bool = True,
        upgrade: bool = False,
        keep_checkpoints: int | None = None,
        rewind_to: int | None = None,
        ray: str | None = None,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Stats:
        """Replay a log into Parquet files in `out/windows`, `out/late` and `out/rejected`, with `out/stats.json`.

        Args:
            to: A sink from `engine.sinks` that takes the results instead, or a dict from the names of tables to sinks.
                `out` then holds `stats.json`, the rows that have yet to be delivered, and the tables with no sink.
            overwrite: Replace the output of another run, and nothing else, once this one has output to show.
            checkpoint: A folder for progress. The same call then goes on after a crash, and writes each row once.
            checkpoint_every: The rows, or the duration, between checkpoints. The default is 25 million rows, or more
                for a large state; for a source that is followed, it is whenever there are results.
            finish: With False, windows stay open in the checkpoint, and the next call reads only what is new.
            upgrade: Go on from the checkpoint of a job that has changed since.
            keep_checkpoints: Keep the state at the end of so many of the latest calls. It holds for later calls too.
            rewind_to: First go back to the end of that call, counting from 1, and remove the later output.
            ray: The address of a Ray cluster to run on; "local" starts one.
        """
        request = Request.parse([self], out, overwrite, checkpoint, checkpoint_every, finish)
        request = request.resuming(upgrade, keep_checkpoints, rewind_to)
        return write(JobQuery(fitted_to(self, source)), [source], request, ray, (threads, memory_limit, spill), to)

    def start(
        self,
        schema: Any = None,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Stream:
        """Start a stream to push batches into. Without `schema`, the first batch sets the types."""
        return Stream(Session.start(JobQuery(self), [schema], Resources.parse(threads, memory_limit, spill)))

    def restore(
        self,
        saved: bytes,
        *,
        upgrade: bool = False,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Stream:
        """Start a stream that goes on from `Stream.snapshot()` of the same job, with any number of threads.

        With `upgrade`, the job may have changed: docs/checkpoints.md says how.
        """
        resources = Resources.parse(threads, memory_limit, spill)
        return Stream(Session.restore(JobQuery(self), saved, resources, upgrade=upgrade))

    def _repr_html_(self) -> str:
        return fields_html("Job", given_options(self))
