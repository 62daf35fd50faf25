"""Carries out a call of `write` on a pool of machines."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic

from engine._errors import JobError
from engine._exec.executor import Executor
from engine._graph.query import Account, Query
from engine._plan.widening import WiderTypes
from engine._ray.bundles import bundles_of
from engine._ray.cluster import connected, import_ray
from engine._ray.owner import Owners
from engine._ray.pool import Pool
from engine._ray.rounds import MOST_OWNERS, Rounds
from engine._ray.staging import Staging
from engine._run.prepare import Preparer
from engine._run.program import Phase
from engine._run.progress import report
from engine._run.reading import prepared_batches
from engine._run.resources import Resources
from engine._sources.description import Files
from engine._sources.files.source import FileSource
from engine._sources.opening import named_files, require_end
from engine._spec.options import Options
from engine._write.call import Call
from engine._write.checkpoints import carry_out
from engine._write.inputs import Input
from engine._write.request import Request
from engine._write.tables import Staged


def write_on_ray(
    query: Query[Any, Account],
    sources: Sequence[object],
    request: Request,
    resources: Resources,
    address: object,
    *,
    every_core: bool,
) -> Account:
    """Run `write` on a Ray cluster, on `every_core` or else on `resources.threads` of its cores.

    When a worker meets rows that need wider types, the call starts again from its last checkpoint in those types.
    """
    files = [_files_for_ray(job, source, address) for job, source in zip(query.jobs, sources, strict=True)]
    widenings: list[WiderTypes] = []
    while True:
        try:
            with Call(query, files, request, resources, widenings) as call:
                if call.is_done:
                    return call.idle_stats()
                if not all(each.log.source.rereadable for each in call.inputs):
                    raise _not_files()
                for number, each in enumerate(call.inputs):
                    with query.naming(number):
                        _decide_zones(each)
                call.settle_text()
                with connected(str(address), None if every_core else resources.threads) as cluster:
                    return carry_out(call, RayWriter(cluster, call))
        except WiderTypes as wider:
            if any(
                (each.side, each.schema, each.sample) == (wider.side, wider.schema, wider.sample) for each in widenings
            ):
                raise  # Another attempt would stop at the same rows.
            widenings.append(wider)


def _files_for_ray(job: Options, source: object, address: object) -> Files:
    """Return the source as files. Refuse what cannot run on Ray, before any folder is made."""
    if not isinstance(address, str) or not address:
        raise JobError(f"ray cannot be {address!r}. Give a cluster's address, 'auto' or 'local'.")
    if "://" in address:
        raise JobError(
            f"ray cannot be a {address.partition(':')[0]}:// address, because the run is driven from a node of the "
            "cluster. Submit it with `ray job submit`, and use ray='auto' (--ray auto)."
        )
    if job.ambiguous == "infer":
        raise JobError(
            "ambiguous='infer' cannot run on Ray, because one reader has to follow the whole log. Remove one."
        )
    for name, used in {"align": job.align is not None, "order='arrival'": job.order == "arrival"}.items():
        if used:
            raise JobError(
                f"{name} cannot run on Ray, because one reader has to put the whole log in order. "
                "Remove one of the two, or store the log in that order first."
            )
    require_end("ray", source)
    files, source = named_files(source)
    if files is None:
        raise _not_files()
    import_ray()
    return files


def _not_files() -> JobError:
    return JobError("ray needs files that every node can read, and this source is not files. Save it to files.")


def _decide_zones(read: Input) -> None:
    """Read until the first time in text shows whether times have offsets, so that all workers agree on that."""
    plan = read.log.plan
    if not plan.decided:
        any(plan.decided for _ in prepared_batches(read.pieces(), Preparer(plan)))


class RayWriter(Generic[Account]):
    """The `Writer` of a call that runs on a pool. It can pause between rounds."""

    def __init__(self, pool: Pool, call: Call[Account]) -> None:
        self._pool, self._call, self._staged = pool, call, defaultdict[str, list[Path]](list)
        staging = Staging(call.folder.staging, tuple(call.request.sinks))
        with call.folder.writing():
            owners = partial(Owners, staging, min(pool.cores, MOST_OWNERS))
            self.executor: Executor[Any, Account] = call.start_executor(call.resources, owners)
        self._rounds = Rounds(pool, self.executor, staging, call.request.checkpoint_every)

    def run(self, is_due: Callable[[int], bool]) -> Generator[Phase, None, None]:
        inputs, executor, bundles = self._call.inputs, self.executor, []
        for each in inputs:
            assert isinstance(each.log.source, FileSource)
            bundles.append(
                partial(bundles_of, self._pool, each.log.source, each.rows_to_skip, self._rounds.bundle_rows)
            )
        size, whole = 0, sum(each.log.source.size or 0 for each in inputs)
        for done in self._rounds.run(bundles, finish=self._call.request.finish):
            for staged in done.staged:
                for table, paths in staged.items():
                    self._staged[table] += paths
            for receipt in done.receipts:
                size += receipt.size
                if (cursor := inputs[receipt.log].cursor) is not None:
                    for file, rows in receipt.files.items():
                        cursor.advance(file, rows)
            report(1.0 if done.last or not whole else min(size / whole, 1), executor.stats, executor)
            yield (
                Phase.PAUSED if not done.last and is_due(sum(log.counts.rows for log in executor.logs)) else Phase.DONE
            )

    def take_staged(self) -> Staged:
        staged, self._staged = dict(self._staged), defaultdict(list)
        return staged

    def close(self) -> None:
        self.executor.close()
