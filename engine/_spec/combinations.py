"""Checks that a job's options go together, and that the names by which they refer to each other exist."""

from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from engine._errors import JobError, suggest
from engine._spec.aggregates import Aggregate, Merge
from engine._spec.formulas import Formula, calls_of
from engine._spec.lookups import lookup_of
from engine._spec.places import Place
from engine._spec.ranks import RANK_COLUMN
from engine._spec.watermarks import BehindClock
from engine._spec.windows import MOST_WINDOWS_PER_ROW, Cumulative, Session, length_of, overlaps, stride_of

BOUNDS = ("window_start", "window_end")
_FIRING_COLUMNS = ("_firing", "_watermark", "_fired_at")
EMIT_COLUMNS = {"final": (), "updates": _FIRING_COLUMNS, "changelog": (*_FIRING_COLUMNS, "_diff")}


def check_job(job: Any, later: Sequence[Any], *, is_stage: bool) -> None:
    """Check `Options` that are being built. `later` are the stages of `then`, and `is_stage` says that `job` is one."""
    _check_combination(job)
    _check_output_names(job)
    _check_results(job)
    _check_dedupe_and_fill(job)
    _check_rank(job)
    _check_lookups(job)
    _check_watermark_per(job, later)
    if not is_stage and (merged := merged_names(job.aggregates)):
        raise JobError(f"merge({merged[0]}) takes up an aggregate of the stage before, so it belongs in then.")
    for earlier, following in pairwise([job, *later]):
        _check_feeding(earlier, following)


def _check_combination(job: Any) -> None:
    if job.early is not None and job.emit == "final":
        raise JobError("early gives provisional results, which emit='final' never shows. Set emit='updates'.")
    if job.arrival is None:
        users = {
            "max_future": job.max_future is not None,
            "behind_clock()": isinstance(job.watermark, BehindClock),
            "order='arrival'": job.order == "arrival",
            "on_invalid='arrival'": job.on_invalid == "arrival",
        }
        if name := next(filter(users.get, users), None):
            raise JobError(f"{name} needs arrival times. Set arrival to the column that says when each row arrived.")
    if job.ambiguous == "infer" and job.time_zone is None:
        raise JobError("ambiguous='infer' is for the local times that clocks repeat. Set time_zone to their zone.")
    if job.ambiguous == "infer" and job.order == "arrival":
        raise JobError("ambiguous='infer' reads the order of the rows, which order='arrival' changes. Remove one.")
    if job.align is not None:
        rivals = {
            "partition": job.partition is not None,
            "known_partitions": job.known_partitions is not None,
            "order='arrival'": job.order == "arrival",
        }
        if name := next(filter(rivals.get, rivals), None):
            raise JobError(
                f"align cannot be used with {name}: it makes each file a partition, and sets the order in which "
                "they are read. Remove one of the two."
            )
    kept = () if job.keep is True else job.keep
    if computed := [name for name in kept if name in job.columns or lookup_of(name, job.lookup)]:
        raise JobError(
            f"keep carries columns as they came, and {computed[0]!r} is computed. Remove it: "
            "the columns that it is computed from are kept."
        )
    if job.known_partitions and job.partition is None:
        raise JobError("known_partitions lists the values of a partition column. Set partition to that column.")


def rivals_of_watermark_per(job: Any, later: Sequence[Any]) -> list[str]:
    """Return the names of the job's options that need one watermark for all keys."""
    names = ("partition", "align", "idle_after", "fill", "rank")
    return [name for name in names if getattr(job, name) is not None] + (["then"] if later else [])


def _check_watermark_per(job: Any, later: Sequence[Any]) -> None:
    if job.watermark_per is not None and not job.key:
        raise JobError("watermark_per='key' needs a key. Set key, or remove it.")
    if job.watermark_per is not None and (name := next(iter(rivals_of_watermark_per(job, later)), None)):
        cure = " max_hold closes the windows of quiet keys." if name == "idle_after" else ""
        raise JobError(f"watermark_per='key' cannot be used with {name}, which needs one watermark for all keys.{cure}")


def _check_output_names(job: Any) -> None:
    owners = dict.fromkeys(
        (*BOUNDS, *EMIT_COLUMNS[job.emit], *([RANK_COLUMN] if job.rank else [])), "a column that Floodmark adds"
    )
    for owner, names in (("a key", job.key), ("an aggregate", job.aggregates)):
        for name in names:
            if name in owners:
                cure = "Rename the aggregate" if names is job.aggregates else "Remove the key, or copy it with columns"
                raise JobError(
                    f"The output would have two columns called {name!r}: {owners[name]} and {owner}. {cure}."
                )
            owners[name] = owner


def _unknown(names: Mapping[str, Place] | None, known: Collection[str]) -> tuple[str, Place] | None:
    """Return the first name that is neither a known column nor a field of one."""
    unknown = (each for each in (names or {}).items() if each[0] not in known and not lookup_of(each[0], known))
    return next(unknown, None)


def _check_results(job: Any) -> None:
    known = dict.fromkeys([*job.key, *BOUNDS])
    for label, aggregate in job.aggregates.items():
        if isinstance(aggregate, Formula) and (unknown := _unknown(aggregate.names, known)):
            name, place = unknown
            cure = f"{suggest(name, known)} A column of the rows goes inside a call, such as sum(amount)."
            raise JobError(
                f"In aggregates, {label!r}: outside its calls, an aggregate reads keys, window_start, window_end and "
                f"the aggregates before it, and {name!r} is none of those. "
                f"{'Move that one up.' if name in job.aggregates else cure}{place.pointer()}"
            )
        known[label] = None
    if unknown := _unknown(job.having and job.having.columns, known):
        name, place = unknown
        raise JobError(
            f"having reads keys, window_start, window_end and aggregates by name, and {name!r} is none of those. "
            f"{suggest(name, known)} To choose among the input's rows, use where.{place.pointer()}"
        )


def _check_dedupe_and_fill(job: Any) -> None:
    window, sessions = job.window, isinstance(job.window, Session)
    if job.dedupe_for is not None and not job.dedupe:
        raise JobError("dedupe_for says how long dedupe remembers a row. Set dedupe to the column that identifies one.")
    if job.dedupe and sessions and job.dedupe_for is None:
        raise JobError("A session has no longest length for dedupe to remember rows by. Set dedupe_for, such as '1h'.")
    if job.fill is None:
        return
    if sessions:
        raise JobError("fill cannot be used with sessions, which exist only where there are rows. Remove fill.")
    period, stride = length_of(window) if isinstance(window, Cumulative) else stride_of(window), stride_of(window)
    if (count := -(-job.fill.nanos // period) * (period // stride)) > MOST_WINDOWS_PER_ROW:
        raise JobError(
            f"fill={job.fill} makes up to {count:,} windows of {window} for one row, and the limit is "
            f"{MOST_WINDOWS_PER_ROW:,}. Use a shorter fill, or longer windows."
        )


def _check_rank(job: Any) -> None:
    if (rank := job.rank) is None:
        return
    if job.emit != "final":
        raise JobError(f"rank compares the keys of a finished window, so it needs emit='final', not {job.emit!r}.")
    if isinstance(job.window, Session):
        raise JobError("rank compares the keys of one window, and sessions differ by key. Rank in a then that follows.")
    if rank.by not in job.aggregates:
        raise JobError(
            f"{rank} ranks by an aggregate's name, and {rank.by!r} is none. {suggest(rank.by, job.aggregates)}"
        )
    if name := next((each for each in rank.per if each not in job.key), None):
        raise JobError(f"In {rank}, per takes some of the key columns, and {name!r} is none. {suggest(name, job.key)}")


def _check_lookups(job: Any) -> None:
    """Refuse cycles through lookups. A cycle among `columns` alone shows only once the input's columns are known."""
    tables = {name: f"the lookup {name}" for name in job.lookup}
    reads = {
        table: [name if name in job.columns else tables.get(lookup_of(name, tables) or "")]
        for name, table in tables.items()
    }
    for name, expression in job.columns.items():
        reads[name] = [tables.get(lookup_of(read, tables) or "") for read in expression.columns or ()]
    try:
        TopologicalSorter(reads).prepare()
    except CycleError as error:
        raise cycle_error(error.args[1]) from None


def cycle_error(names: Sequence[str]) -> JobError:
    return JobError(
        f"columns and lookup need each other's results in a cycle: {' -> '.join(names)}. Rename one of them."
    )


def merged_names(aggregates: Mapping[str, Aggregate]) -> list[str]:
    return [each.column for each in calls_of(aggregates).values() if isinstance(each, Merge)]


def _check_feeding(earlier: Any, later: Any) -> None:
    if earlier.emit != "final":
        raise JobError(f"then takes each window once, so the stage before it needs emit='final', not {earlier.emit!r}.")
    for name in merged_names(later.aggregates):
        if name not in earlier.aggregates:
            raise JobError(
                f"merge({name}) takes the name of an aggregate of the stage before. {suggest(name, earlier.aggregates)}"
            )
        if isinstance(earlier.aggregates[name], Formula):
            raise JobError(
                f"merge({name}) needs an aggregate that is one call, and that is {earlier.aggregates[name]}. "
                "Give each of its calls a name, and merge those."
            )
        if overlaps(earlier.window):
            raise JobError(f"merge({name}) would count rows twice, since the windows of {earlier.window} overlap.")
    given = [*earlier.key, *BOUNDS, *earlier.aggregates, *([RANK_COLUMN] if earlier.rank else []), *later.columns]
    names = {name: Place(name, 0, len(name)) for name in (*later.key, *later.dedupe, *later.lookup)}
    for expression in (*later.columns.values(), later.where):
        names |= (expression and expression.columns) or {}
    if unknown := _unknown(names, given):
        name, place = unknown
        raise JobError(
            f"then reads the columns of the stage before, and {name!r} is none of them. "
            f"{suggest(name, given)}{place.pointer()}"
        )
