"""Carries out a call of `Job.write` on a pool of machines."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from engine._errors import JobError
from engine._plan.widening import WiderTypes
from engine._ray.bundles import bundles_of
from engine._ray.cluster import connected, import_ray
from engine._ray.pool import Pool
from engine._ray.retries import until_types_hold
from engine._ray.rounds import Rounds
from engine._ray.staging import Staging
from engine._run.prepare import Preparer
from engine._run.program import Phase
from engine._run.progress import report
from engine._run.reading import prepared_batches
from engine._run.resources import Resources
from engine._run.results import Stats
from engine._run.runtime import State
from engine._run.time_by_key import time_of
from engine._run.widening import widened_run_state
from engine._sources.description import Files
from engine._sources.files.source import FileSource
from engine._sources.opening import named_files, require_end
from engine._spec.options import Options
from engine._write.call import Call, JobCall, Request
from engine._write.checkpoints import carry_out
from engine._write.inputs import Input
from engine._write.tables import Staged


def write_on_ray(
    job: Options, source: object, request: Request, resources: Resources, address: object, *, every_core: bool
) -> Stats:
    """Without `every_core`, `resources.threads` is the number of the cluster's cores to use."""
    files = files_for_ray(job, source, address)

    def attempt(widenings: Sequence[WiderTypes]) -> Stats:
        with JobCall(job, files, request, resources) as call:
            if call.is_done:
                return call.idle_stats()
            with cluster_for(call, address, every_core=every_core) as cluster:
                return carry_out(call, RayWriter(cluster, call, widenings))

    return until_types_hold(attempt)


def files_for_ray(job: Options, source: object, address: object) -> Files:
    """Refuses what cannot run there, before any folder is made."""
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


def cluster_for(call: Call[Any, Any], address: object, *, every_core: bool) -> AbstractContextManager[Pool]:
    if not all(each.log.source.rereadable for each in call.inputs):
        raise _not_files()
    for each in call.inputs:
        _decide_zones(each)
    return connected(str(address), None if every_core else call.resources.threads)


def _not_files() -> JobError:
    return JobError("ray needs files that every node can read, and this source is not files. Save it to files.")


class RayWriter:
    """The `Writer` of a call that runs on a pool. It can pause between rounds."""

    def __init__(self, pool: Pool, call: JobCall, widenings: Sequence[WiderTypes] = ()) -> None:
        """`widenings` are those that earlier attempts at this call have asked for."""
        opened_with = call.input.log.plan
        plan = call.input.log.widen_again(widenings)
        self._pool, self._call, self._staged = pool, call, defaultdict[str, list[Path]](list)
        limits = call.resources, call.request.checkpoint_every
        self._rounds = Rounds(pool, plan, Staging(call.folder.staging), *limits)
        if (snapshot := call.snapshot) is not None:
            state = State(snapshot.time().dump(), snapshot.counts, snapshot.dumps())
            if plan is not opened_with:
                state = widened_run_state(opened_with, plan, state)
            with call.folder.writing():
                self._rounds.load(time_of(plan).load(state.time), state.counts, state.stages)

    @property
    def stats(self) -> Stats:
        return self._rounds.stats

    def run(self, is_due: Callable[[int], bool]) -> Generator[Phase, None, None]:
        call, source, taken, size = self._call, self._call.input.log.source, self._call.input.rows_to_skip, 0
        assert isinstance(source, FileSource)
        bundles = partial(bundles_of, self._pool, source, taken, self._rounds.bundle_rows)
        for done in self._rounds.run(bundles, call.input.file_start, finish=call.request.finish):
            for each in done.staged:
                for table, paths in each.items():
                    self._staged[table] += paths
            for receipt in done.receipts:
                size += receipt.size
                if call.input.cursor is not None:
                    for file, rows in receipt.files.items():
                        call.input.cursor.advance(file, rows)
            report(1.0 if done.last or not source.size else min(size / source.size, 1), self.stats)
            yield Phase.PAUSED if not done.last and is_due(self.stats.rows) else Phase.DONE

    def take_staged(self) -> Staged:
        staged, self._staged = dict(self._staged), defaultdict(list)
        return staged

    def dump(self) -> State:
        return self._rounds.dump()

    def close(self) -> None:
        pass


def _decide_zones(read: Input) -> None:
    """Text tells by its first readable time whether times have offsets. Every worker must start from that."""
    plan = read.log.plan
    if not plan.decided:
        any(plan.decided for _ in prepared_batches(read.pieces(), Preparer(plan)))
