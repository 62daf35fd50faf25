"""From a running job to a snapshot, and back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal, TypeAlias

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import buffer_of, int64_array, numbers_of
from engine._errors import FloodmarkError, StateError
from engine._plan.lookups import with_tables_read
from engine._plan.plan import Learned, Plan
from engine._plan.timing import END, UNSET
from engine._run.counts import Counts
from engine._run.intake import Advance
from engine._run.repeats import Courses, no_courses
from engine._run.resources import Resources
from engine._run.runtime import Runtime, State
from engine._run.spill.runtime import runtime_for
from engine._run.stages.shard import Shard, keys_of
from engine._run.stages.tail import Tail
from engine._run.time import SavedTime, Time
from engine._snapshot.checks import MOST_COUNT, check_batch, check_same_job, integers, typed
from engine._snapshot.container import Section, damaged, pack, unpack
from engine._snapshot.migrations import up_to_date
from engine._spec.options import Options, describe
from engine._spec.quantities import Instant

Provisional: TypeAlias = Literal["declared", "guessed"]
"""Where the types of a plan that has seen no row came from: `start(schema=...)`, or an empty frame."""

_KEY_GROUP = pa.field("key_group", pa.uint16())
_MOST_NANOS = 2**63 * 10**9


def write_snapshot(
    file: BinaryIO, plan: Plan, state: State, provisional: Provisional | None = None, advances: Sequence[Advance] = ()
) -> None:
    """A `provisional` plan may give way to another, on which the `advances` are made again."""
    sections = {
        "input": Section(plan.schema.remove_metadata(), []),
        "time": Section(state.time.partitions.schema, [state.time.partitions]),
    }
    for name, (empty,) in Shard(plan).dump().items():
        batches = (_by_key_group(dump, plan) for dump in state.stages[name] if dump.num_rows)
        sections[name] = Section(empty.schema.append(_KEY_GROUP), batches)
    for name, (empty,) in Tail(plan).dump().items():
        sections[name] = Section(empty.schema, [dump for dump in state.stages[name] if dump.num_rows])
    if state.courses is not None:
        sections["courses"] = Section(state.courses.schema, [state.courses])
    header = {
        "job": describe(plan.job),
        "sections": list(sections),
        "from_files": plan.from_files,
        **plan.learned.to_json(),
        "tick": plan.timing.unit,
        "time": state.time.numbers,
        "counts": state.counts._asdict(),
    }
    pack(
        file,
        header if provisional is None else {**header, "provisional": provisional, **_moves(advances)},
        sections.values(),
    )


def write_untyped_snapshot(file: BinaryIO, job: Options, advances: Sequence[Advance]) -> None:
    """Of a stream that has seen no types."""
    pack(file, {"job": describe(job), "sections": [], **_moves(advances)}, [])


def _moves(advances: Sequence[Advance]) -> dict[str, Any]:
    return {"moves": [[name, at.nanos, at.zoned] for name, at in advances]}


def _by_key_group(dump: pa.RecordBatch, plan: Plan) -> pa.RecordBatch:
    """The sort is stable, because a key's rows must be loaded in the order in which they were dumped."""
    groups = _core.key_groups(keys_of(dump, plan))
    column = pa.Array.from_buffers(_KEY_GROUP.type, len(groups), [None, buffer_of(groups)])
    return dump.append_column(_KEY_GROUP, column).take(int64_array(np.argsort(groups, kind="stable")))


@contextmanager
def reading_snapshot() -> Iterator[None]:
    try:
        yield
    except StateError:
        raise
    except MemoryError:
        raise StateError(
            "The snapshot does not fit in memory, or is damaged. Restore it on a larger machine."
        ) from None
    except (FloodmarkError, ValueError) as error:
        raise damaged(error) from error
    except Exception as error:
        raise damaged(f"{type(error).__name__}: {error}") from error


class Snapshot:
    """Saved state that has been checked against a job. `plan` is None for a stream that had seen no types."""

    def __init__(self, job: Options, data: bytes) -> None:
        self.plan: Plan | None = None
        self.advances: list[Advance] = []
        with reading_snapshot():
            self._header, sections = up_to_date(*unpack(data))
            check_same_job(describe(job), typed(self._header["job"], dict, "the job"), "snapshot")
            self._sections = dict(zip(self._header["sections"], sections, strict=True))
            self.provisional: Provisional | None = self._header.get("provisional")
            if self.provisional or not sections:
                self.advances = [_advance(*each) for each in self._header["moves"]]
        if not sections:
            return
        job = with_tables_read(job)  # What is wrong with a table is no damage to the snapshot.
        with reading_snapshot():
            self.plan = _plan(job, self._sections["input"].schema, self._header)
            self.counts = Counts(**integers(self._header["counts"], Counts._fields))
            if self.counts.accepted < 0:
                raise ValueError("its counts of rows do not add up")

    def restore(self, resources: Resources) -> Runtime:
        assert self.plan is not None
        runtime, dumps = runtime_for(self.plan, resources, self.time(), self.counts), self.dumps()
        with reading_snapshot():
            runtime.load(dumps)
        runtime.courses = self.courses()
        return runtime

    def courses(self) -> Courses | None:
        assert self.plan is not None
        if (blank := no_courses(self.plan)) is None:
            return None
        with reading_snapshot():
            (courses,) = self._sections["courses"].batches
            check_batch(courses, blank.schema, ["partition"])
        return courses

    def time(self) -> Time:
        assert self.plan is not None
        with reading_snapshot():
            time, (partitions,) = Time(self.plan), self._sections["time"].batches
            blank = time.dump()
            check_batch(partitions, blank.partitions.schema, ("name", "strategy"))
            rows = numbers_of(partitions["rows"], np.int64)
            if ((rows < 0) | (rows > MOST_COUNT)).any():
                raise ValueError("a partition's count of rows is out of range")
            return time.load(SavedTime(integers(self._header["time"], blank.numbers, UNSET, END), partitions))

    def dumps(self) -> dict[str, list[pa.RecordBatch]]:
        assert self.plan is not None
        dumps = {}
        with reading_snapshot():
            for name, (empty,) in Shard(self.plan).dump().items():
                batches = self._sections[name].batches
                for batch in batches:
                    check_batch(batch, empty.schema.append(_KEY_GROUP), empty.schema.names[: len(self.plan.keys)])
                dumps[name] = [batch.drop_columns(_KEY_GROUP.name) for batch in batches]
            for name, (empty,) in Tail(self.plan).dump().items():
                dumps[name] = list(self._sections[name].batches)
                for batch in dumps[name]:
                    check_batch(batch, empty.schema, [each for each in empty.schema.names if each.startswith("key")])
        return dumps


def _advance(name: Any, nanos: object, zoned: object) -> Advance:
    at = Instant(typed(nanos, int, "a time"), typed(zoned, bool, "a time's zone"))
    if name not in ("clock", "watermark") or abs(at.nanos) > _MOST_NANOS:
        raise ValueError("a move of time is not valid")
    return name, at


def _plan(job: Options, schema: pa.Schema, header: Any) -> Plan:
    from_files = typed(header["from_files"], bool, "from_files")
    plan = Plan(job, schema, from_files=from_files, learned=Learned.from_json(job, header))
    if plan.timing.unit != header["tick"]:
        raise ValueError("its times are not in the job's unit")
    return plan
