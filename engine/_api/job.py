"""The ways to run a job."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from engine._api.stream import Stream, restored_stream
from engine._errors import within_memory
from engine._run.display import fields_html
from engine._run.log import fitted_to
from engine._run.replay import replay
from engine._run.resources import Resources, memory_advice
from engine._run.results import Result, Stats, join_results
from engine._sources.locations import FolderLike
from engine._sources.opening import require_end
from engine._spec.options import Options, given_options
from engine._spec.quantities import DurationLike
from engine._write.call import JobCall, Request
from engine._write.checkpoints import carry_out
from engine._write.local import LocalWriter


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
        """Replay a whole log, and give all that came of it."""
        require_end("run", source)
        resources = Resources.parse(threads, memory_limit, spill)
        with within_memory(memory_advice(self, resources)):
            return join_results(list(replay(fitted_to(self, source), source, resources)))

    def replay(
        self,
        source: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Iterator[Result]:
        """As `run`, a result at a time. A large firing, as at the end of the input, comes as several results."""
        return replay(fitted_to(self, source), source, Resources.parse(threads, memory_limit, spill))

    def write(
        self,
        source: object,
        out: FolderLike,
        *,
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
        """As `run`, streamed to Parquet in `out/windows`, `out/late` and `out/rejected`, with `out/stats.json`.

        Args:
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
        request = request.going_on(upgrade, keep_checkpoints, rewind_to)
        resources = Resources.parse(threads, memory_limit, spill, on_ray=ray is not None)
        if ray is not None:
            from engine._ray.write import write_on_ray  # Local runs need not wait for these imports.

            with closing(resources):
                return write_on_ray(self, source, request, resources, ray, every_core=threads is None)
        with (
            closing(resources),
            within_memory(memory_advice(self, resources)),
            JobCall(fitted_to(self, source), source, request, resources) as call,
        ):
            return call.idle_stats() if call.is_done else carry_out(call, LocalWriter(call))

    def start(
        self,
        schema: Any = None,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Stream:
        """A stream to push batches into. Without `schema`, the first batch sets the types."""
        return Stream(self, Resources.parse(threads, memory_limit, spill), schema)

    def restore(
        self,
        saved: bytes,
        *,
        upgrade: bool = False,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Stream:
        """A stream that goes on from `Stream.snapshot()` of the same job, with any number of threads.

        With `upgrade`, the job may have changed: docs/checkpoints.md says how.
        """
        return restored_stream(self, Resources.parse(threads, memory_limit, spill), saved, upgrade=upgrade)

    def _repr_html_(self) -> str:
        return fields_html("Job", given_options(self))
