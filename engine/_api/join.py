"""The ways to run a join."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from engine._api.join_stream import JoinStream
from engine._api.stream import saved_bytes
from engine._errors import within_memory
from engine._join.replay import MEMORY_ADVICE, join_fitted_to, replay_join
from engine._join.results import JoinResult, JoinStats, all_together
from engine._join.sides import reading_job
from engine._join.write import JoinCall, LocalJoinWriter
from engine._run.resources import Resources
from engine._sources.locations import FolderLike
from engine._sources.opening import require_end
from engine._spec.joins import LEFT, RIGHT, JoinOptions
from engine._spec.quantities import DurationLike
from engine._write.call import Request
from engine._write.checkpoints import carry_out


class Join(JoinOptions):
    """Which rows of two logs go together. It is immutable, picklable and checked when built.

    It runs in the five ways that a `Job` does, with two sources.
    """

    def run(
        self,
        left: object,
        right: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> JoinResult:
        """Replay two whole logs, and give all that came of them."""
        require_end("run", left, right)
        with within_memory(MEMORY_ADVICE):
            return all_together(list(self.replay(left, right, threads=threads, memory_limit=memory_limit, spill=spill)))

    def replay(
        self,
        left: object,
        right: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Iterator[JoinResult]:
        """As `run`, a result at a time. A row with very many matches comes as several results."""
        return replay_join(
            join_fitted_to(self, left, right), (left, right), Resources.parse(threads, memory_limit, spill)
        )

    def write(
        self,
        left: object,
        right: object,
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
    ) -> JoinStats:
        """As `run`, streamed to Parquet in `out/joined` (or `out/windows`), `out/left_late` and so on.

        The other arguments are those of `Job.write`.
        """
        jobs = [reading_job(self, side) for side in (LEFT, RIGHT)]
        request = Request.parse(jobs, out, overwrite, checkpoint, checkpoint_every, finish)
        request = request.going_on(upgrade, keep_checkpoints, rewind_to)
        resources = Resources.parse(threads, memory_limit, spill, on_ray=ray is not None)
        if ray is not None:
            from engine._join.ray import write_join_on_ray  # Local runs need not wait for these imports.

            with closing(resources):
                return write_join_on_ray(self, (left, right), request, resources, ray, every_core=threads is None)
        join = join_fitted_to(self, left, right)
        with (
            closing(resources),
            within_memory(MEMORY_ADVICE),
            JoinCall(join, (left, right), request, resources) as call,
        ):
            return call.idle_stats() if call.is_done else carry_out(call, LocalJoinWriter(call))

    def start(
        self,
        left: Any = None,
        right: Any = None,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> JoinStream:
        """A stream to push batches into. `left` and `right` are schemas; without one, a side's first batch sets it."""
        return JoinStream(self, Resources.parse(threads, memory_limit, spill), (left, right))

    def restore(
        self,
        saved: bytes,
        *,
        upgrade: bool = False,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> JoinStream:
        """A stream that goes on from `JoinStream.snapshot()` of the same join, with any number of threads."""
        return JoinStream(
            self, Resources.parse(threads, memory_limit, spill), saved=saved_bytes(saved), upgrade=upgrade
        )
