"""The ways to run a job."""

import os
from collections.abc import Iterator
from typing import Any

from engine._errors import JobError
from engine._options import Options
from engine._results import Result, Stats, join_results
from engine._run.replay import Replay
from engine._run.resources import Resources
from engine._stream import Stream
from engine._write.write import write


class Job(Options):
    """What to compute from a log. It is immutable, picklable and checked when built.

    Every way to run it takes `threads` (by default, the cores that the process may use) and `memory_limit`
    (a size of state, such as "4GiB", past which the run stops with a `StateError`).
    """

    def run(self, source: object, *, threads: int | None = None, memory_limit: int | str | None = None) -> Result:
        """Replay a whole log, and give all that came of it."""
        return join_results(list(self.replay(source, threads=threads, memory_limit=memory_limit)))

    def replay(
        self, source: object, *, threads: int | None = None, memory_limit: int | str | None = None
    ) -> Iterator[Result]:
        """As `run`, a piece at a time. The last result holds what the end of the input fired."""
        return iter(Replay.open(self, source, Resources.parse(threads, memory_limit)))

    def write(
        self,
        source: object,
        out: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        finish: bool = True,
        ray: str | None = None,
        threads: int | None = None,
        memory_limit: int | str | None = None,
    ) -> Stats:
        """As `run`, streamed to Parquet in the folder `out`."""
        if checkpoint is not None or checkpoint_every is not None or not finish or ray is not None:
            raise JobError("checkpoint, checkpoint_every, finish=False and ray are not available yet.")
        return write(self, source, out, Resources.parse(threads, memory_limit), overwrite=overwrite)

    def start(self, schema: Any = None, *, threads: int | None = None, memory_limit: int | str | None = None) -> Stream:
        """A stream to push batches into. Without `schema`, the first batch sets the types."""
        return Stream(self, Resources.parse(threads, memory_limit), schema)
