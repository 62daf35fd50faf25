"""Carries out a call of `Job.write` on a pool of machines."""

from collections import defaultdict
from contextlib import ExitStack

from engine._errors import JobError
from engine._ray.bundles import bundles_of
from engine._ray.cluster import connected, import_ray
from engine._ray.pool import Pool
from engine._ray.rounds import Rounds
from engine._ray.staging import Staged, Staging
from engine._run.prepare import Preparer
from engine._run.progress import Progress, report
from engine._run.resources import Resources
from engine._run.results import Stats
from engine._run.runtime import Runtime
from engine._snapshot.state import Capture
from engine._sources.files.source import FileSource
from engine._sources.opening import named_files
from engine._spec.options import Options
from engine._write.call import Call, Request
from engine._write.signals import HeldSignals


def write_on_ray(
    job: Options, source: object, request: Request, resources: Resources, address: object, *, every_core: bool
) -> Stats:
    """Without `every_core`, `resources.threads` is the number of the cluster's cores to use."""
    if not isinstance(address, str) or not address:
        raise JobError(f"ray cannot be {address!r}. Give a cluster's address, 'auto' or 'local'.")
    if "://" in address:
        raise JobError(
            f"ray cannot be a {address.partition(':')[0]}:// address, because the run is driven from a node of the "
            "cluster. Submit it with `ray job submit`, and use ray='auto' (--ray auto)."
        )
    for name, used in {"align": job.align is not None, "order='arrival'": job.order == "arrival"}.items():
        if used:
            raise JobError(
                f"{name} cannot run on Ray, because one reader has to put the whole log in order. "
                "Remove one of the two, or store the log in that order first."
            )
    files, source = named_files(source)
    if files is None:
        raise _not_files()
    import_ray()
    with Call(job, files, request, resources) as call:
        if call.is_done:
            return call.saved_stats()
        if not call.log.source.rereadable:
            raise _not_files()
        with connected(address, None if every_core else resources.threads) as cluster:
            return write_on(cluster, call)


def _not_files() -> JobError:
    return JobError("ray needs files that every node can read, and this source is in this process. Save it to files.")


def write_on(pool: Pool, call: Call) -> Stats:
    source, snapshot, ledger, request = call.log.source, call.snapshot, call.ledger, call.request
    assert isinstance(source, FileSource)
    _decide_zones(call)
    alone, staging = Resources(memory_limit=call.resources.memory_limit), Staging(call.folder.staging)
    runtime = Runtime(call.log.plan, alone) if snapshot is None else snapshot.restore_time(alone)
    rounds = Rounds(pool, runtime, staging, request.checkpoint_every)
    if snapshot is not None:
        with call.folder.writing():
            rounds.adopt(snapshot.dumps(runtime), snapshot.counts)
    taken = ledger.rows_read(ledger.unread[0].name) if ledger is not None and ledger.unread else 0
    if taken:
        runtime.file_start = source.files[0].path, runtime.counts["rows"] - taken
    staged: Staged = defaultdict(list)
    size, rows_at_checkpoint = 0, runtime.counts["rows"]
    with ExitStack() as stack:
        signals = HeldSignals() if request.checkpoint is None else stack.enter_context(HeldSignals())
        for done in rounds.run(lambda: bundles_of(pool, source, taken, rounds.bundle_rows), finish=request.finish):
            for each in done.staged:
                for table, paths in each.items():
                    staged[table] += paths
            for receipt in done.receipts:
                size += receipt.size
                if ledger is not None:
                    for file, rows in receipt.files.items():
                        ledger.note(file, rows)
            stats = rounds.stats
            report(Progress(1.0 if done.last or not source.size else min(size / source.size, 1), stats))
            due = signals.pending is not None or stats.rows - rows_at_checkpoint >= call.interval(stats.open_windows)
            if done.last or (request.checkpoint is not None and due):
                _commit(call, rounds, staged, end=done.last)
                staged, rows_at_checkpoint = defaultdict(list), stats.rows
                signals.deliver()
    return rounds.stats


def _decide_zones(call: Call) -> None:
    """Text tells by its first readable time whether times have offsets. Every worker must start from that."""
    plan, preparer = call.log.plan, Preparer(call.log.plan)
    if plan.decided:
        return
    for piece in call.pieces():
        for chunk in piece.chunks():
            preparer.prepare(chunk)
            if plan.decided:
                return


def _commit(call: Call, rounds: Rounds, staged: Staged, *, end: bool) -> None:
    stats, state = rounds.stats, None
    with call.folder.writing():
        if end:
            with Staging(call.folder.staging).writer() as writer:
                empty = writer.take(call.log.plan, {table for table in call.tables_without_files if not staged[table]})
            staged = {table: staged[table] + paths for table, paths in empty.items()}
        if call.request.checkpoint is not None:
            counts = {name: getattr(stats, name) for name in ("late", "unassigned", "partly_late", "emitted")}
            state = Capture.of(rounds.runtime, rounds.dumps(), counts)
    call.commit(staged, stats, state, end=end)
