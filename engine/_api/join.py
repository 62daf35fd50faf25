"""The ways to run a join."""

from typing import Any

from engine._api.replay import Replay
from engine._api.running import run, write
from engine._api.session import Session
from engine._api.stream import JoinStream
from engine._join.results import JoinResult, JoinStats
from engine._join.sides import join_fitted_to
from engine._lowering.join import JoinQuery
from engine._run.resources import Resources
from engine._sinks.parsing import SinksLike
from engine._sources.locations import FolderLike
from engine._sources.opening import require_end
from engine._spec.joins import JoinOptions
from engine._spec.quantities import DurationLike
from engine._write.request import Request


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
        return run(
            JoinQuery(join_fitted_to(self, left, right)), (left, right), Resources.parse(threads, memory_limit, spill)
        )

    def replay(
        self,
        left: object,
        right: object,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> Replay[JoinResult, JoinStats]:
        """Replay two whole logs a result at a time. A row with very many matches comes as several results."""
        query = JoinQuery(join_fitted_to(self, left, right))
        return Replay(query, (left, right), (threads, memory_limit, spill))

    def write(
        self,
        left: object,
        right: object,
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
    ) -> JoinStats:
        """Replay two logs into Parquet files in `out/joined` (or `out/windows`), `out/left_late` and so on.

        The other arguments are those of `Job.write`.
        """
        query = JoinQuery(join_fitted_to(self, left, right))
        request = Request.parse(query.jobs, out, overwrite, checkpoint, checkpoint_every, finish)
        request = request.resuming(upgrade, keep_checkpoints, rewind_to)
        return write(query, (left, right), request, ray, (threads, memory_limit, spill), to)

    def start(
        self,
        left: Any = None,
        right: Any = None,
        *,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> JoinStream:
        """Start a stream to push batches into. Without a schema in `left` or `right`, the first batch sets it."""
        return JoinStream(Session.start(JoinQuery(self), (left, right), Resources.parse(threads, memory_limit, spill)))

    def restore(
        self,
        saved: bytes,
        *,
        upgrade: bool = False,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        spill: FolderLike | None = None,
    ) -> JoinStream:
        """Start a stream that goes on from `JoinStream.snapshot()` of the same join, with any number of threads."""
        resources = Resources.parse(threads, memory_limit, spill)
        return JoinStream(Session.restore(JoinQuery(self), saved, resources, upgrade=upgrade))
