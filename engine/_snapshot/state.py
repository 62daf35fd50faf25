"""From a running job to a snapshot, and back."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, BinaryIO, Literal, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import buffer_of, numbers_of
from engine._arrow.rows import one_batch
from engine._errors import StateError
from engine._plan.lookups import with_tables_read
from engine._plan.plan import Learned, Plan
from engine._plan.timing import END, UNSET
from engine._run.counts import Counts
from engine._run.intake import Advance
from engine._run.repeats import Courses, no_courses
from engine._run.resources import Resources
from engine._run.runtime import Runtime, State
from engine._run.spill.runtime import runtime_for
from engine._run.stages.contract import Dumps, mapped
from engine._run.stages.shard import Shard, keys_of
from engine._run.stages.tail import Tail
from engine._run.stages.windows import Windows
from engine._run.time import SavedTime, Time
from engine._run.time_by_key import time_of
from engine._snapshot.checks import (
    MOST_COUNT,
    check_same_job,
    checked,
    integers,
    needs_upgrade,
    reading_snapshot,
    typed,
)
from engine._snapshot.container import Section, pack, unpack
from engine._snapshot.lanes import realigned, value_types, without_state
from engine._snapshot.migrations import up_to_date
from engine._snapshot.pages import Pages, PageWriter
from engine._snapshot.upgrade import (
    READS_MORE,
    Probe,
    is_unsettled,
    not_upgradable,
    upgraded_header,
    upgraded_schema,
    upgraded_time,
)
from engine._snapshot.withdrawals import check_withdrawals, with_quantiles_pinned
from engine._spec.changes import as_it_began, new_aggregates, value_of
from engine._spec.combinations import merged_names
from engine._spec.options import Options, describe
from engine._spec.quantities import Instant

Provisional: TypeAlias = Literal["declared", "guessed"]
"""Where the types of a plan that has seen no row came from: `start(schema=...)`, or an empty frame."""

_KEY_GROUP = pa.field("key_group", pa.uint16())
_MOST_NANOS = 2**63 * 10**9


def write_snapshot(
    file: BinaryIO,
    plan: Plan,
    state: State,
    provisional: Provisional | None = None,
    advances: Sequence[Advance] = (),
    *,
    pages: PageWriter | None = None,
    prefix: str = "",
) -> None:
    """A `provisional` plan may give way to another, on which the `advances` are made again."""
    sections = {
        "input": Section(plan.schema.remove_metadata(), []),
        "time": Section(state.time.partitions.schema, [state.time.partitions]),
    }
    for name, (empty,) in Shard(plan).dump().items():
        batches = mapped(partial(_with_key_groups, plan), state.stages[name])
        sections[name] = Section(empty.schema.append(_KEY_GROUP), batches, _key_groups)
    for name, (empty,) in Tail(plan).dump().items():
        sections[name] = Section(empty.schema, [dump for dump in state.stages[name] if dump.num_rows])
    if state.courses is not None:
        sections["courses"] = Section(state.courses.schema, [state.courses])
    header = {
        "job": describe(plan.job),
        "from_files": plan.from_files,
        **plan.learned.to_json(),
        "tick": plan.timing.unit,
        "bound_tick": plan.timing.bound_unit,
        "value_types": value_types(plan),
        "time": state.time.numbers,
        "counts": state.counts._asdict(),
    }
    header |= {} if provisional is None else {"provisional": provisional, **_moves(advances)}
    pack_with(pages, prefix, file, header, sections)


def write_untyped_snapshot(file: BinaryIO, job: Options, advances: Sequence[Advance]) -> None:
    """Of a stream that has seen no types."""
    pack(file, {"job": describe(job), "sections": [], **_moves(advances)}, [])


def _moves(advances: Sequence[Advance]) -> dict[str, Any]:
    return {"moves": [[name, at.nanos, at.zoned] for name, at in advances]}


def _with_key_groups(plan: Plan, dump: pa.RecordBatch) -> pa.RecordBatch:
    groups = _core.key_groups(keys_of(dump, plan))
    return dump.append_column(
        _KEY_GROUP, pa.Array.from_buffers(_KEY_GROUP.type, len(groups), [None, buffer_of(groups)])
    )


def _key_groups(rows: pa.RecordBatch) -> NDArray[np.uint16]:
    return numbers_of(rows[_KEY_GROUP.name], np.uint16)


def pack_with(
    pages: PageWriter | None, prefix: str, file: BinaryIO, header: dict[str, Any], sections: Mapping[str, Section]
) -> None:
    sections, paged = (sections, []) if pages is None else pages.take(sections, prefix)
    pack(file, {**header, "sections": list(sections), **({"paged": paged} if paged else {})}, sections.values())


def sections_with(pages: Pages | None, header: Any, listed: Sequence[Section]) -> dict[str, Section]:
    sections = dict(zip(header["sections"], listed, strict=True))
    if not header.get("paged"):
        return sections
    if pages is None:
        raise StateError("This snapshot is part of a checkpoint, whose other files it needs. Give its folder to write.")
    return pages.filled(sections, header["paged"])


class Snapshot:
    """Saved state that has been checked against a job. `plan` is None for a stream that had seen no types."""

    def __init__(
        self,
        job: Options,
        data: bytes,
        pages: Pages | None = None,
        *,
        upgrade: bool = False,
        probe: Probe = lambda: None,
    ) -> None:
        self.plan: Plan | None = None
        self.advances: list[Advance] = []
        with reading_snapshot():
            self._header, sections = up_to_date(*unpack(data))
            saved_job = typed(self._header["job"], dict, "the job")
            self._changed = check_same_job(describe(job), saved_job, "snapshot", upgrade=upgrade)
            self.job = job = as_it_began(job, saved_job)
            self._sections = sections_with(pages, self._header, sections)
            self.provisional: Provisional | None = self._header.get("provisional")
            if self.provisional or not sections:
                self.advances = [_advance(*each) for each in self._header["moves"]]
            if self._header.get("quantiles_rounded_down"):
                self._sections = with_quantiles_pinned(job, self._sections)
        if not sections:
            return
        job = with_tables_read(job)  # What is wrong with a table is no damage to the snapshot.
        with reading_snapshot():
            self.counts = Counts(**integers(self._header["counts"], Counts._fields))
            self.watermark, self.clock = integers(self._header["time"], ("watermark", "clock"), UNSET, END).values()
            if self.counts.accepted < 0:
                raise ValueError("its counts of rows do not add up")
            schema = self._sections["input"].schema
            if not (self._changed or is_unsettled(self._header)):
                try:
                    self._realign(plan := _plan(job, schema, self._header), ())
                    self.plan = plan
                    return
                except KeyError:
                    if saved_job["aggregates"] == describe(job)["aggregates"]:
                        raise
                # What looked like other spacing, as in `a-b` and `a - b`, was a column's name and an expression.
                self._changed = {"aggregates"}
                if not upgrade:
                    raise needs_upgrade(f"aggregates was {saved_job['aggregates']}", "snapshot")
        self._upgrade(job, schema, probe() if is_unsettled(self._header) or self._changed & READS_MORE else None)

    def _upgrade(self, job: Options, schema: pa.Schema, fresh: Plan | None) -> None:
        """What is wrong with the changed job is no damage to the snapshot."""
        with reading_snapshot():
            new = new_aggregates(describe(job), self._header["job"])
            header = self._header = upgraded_header(job, self._header, self._changed, new, fresh)
            schema = upgraded_schema(job, schema, fresh)
            saved, types = self._sections["windows"].schema, dict(header.get("value_types", {}))
            added = set(Learned.from_json(job, header).conventions.added)

        def planned() -> Plan:
            header["conventions"]["added"] = [name for name in job.aggregates if name in added | new]
            return Plan(job, schema, from_files=bool(header["from_files"]), learned=Learned.from_json(job, header))

        plan = planned()
        if lacking := without_state(plan, Windows(plan).dump().schema, saved, types) - new:
            new |= lacking
            plan = planned()
        if merged := new.intersection(merged_names(plan.later[0].aggregates) if plan.later else ()):
            raise not_upgradable(f"then merges the states of {min(merged)!r}, which would be of another kind")
        redefined = new.intersection(value_of(header["job"]["aggregates"]))
        check_withdrawals(job, self._sections["windows"], self._changed, redefined)
        if plan.timing.unit != header["tick"] or (plan.later and plan.timing.bound_unit != header["bound_tick"]):
            raise not_upgradable(f"the job would count time in finer ticks than it has so far ({header['tick']})")
        try:
            self._realign(plan, new)
        except KeyError:
            raise not_upgradable("the key, or a column that then takes, would have another type") from None
        self.plan = plan

    def _realign(self, plan: Plan, new: Collection[str]) -> None:
        for name, (empty,) in (Shard(plan).dump() | Tail(plan).dump()).items():
            wanted = empty.schema if name.startswith("then ") or name == "fill" else empty.schema.append(_KEY_GROUP)
            own = new if name == "windows" else ()
            self._sections[name] = realigned(self._sections[name], wanted, plan.rules.is_column, own)

    def restore(self, resources: Resources) -> Runtime:
        assert self.plan is not None
        runtime, dumps = runtime_for(self.plan, resources, self.time(), self.counts), self.dumps()
        with reading_snapshot():
            runtime.load(dumps)
        runtime.courses = self.courses()
        return runtime

    def courses(self) -> Courses | None:
        assert self.plan is not None
        if (blank := no_courses(self.plan)) is None or "ambiguous" in self._changed:
            return blank
        if self._changed and self._sections["courses"].schema != blank.schema:
            return blank
        with reading_snapshot():
            return self._whole("courses", blank.schema, ["partition"])

    def _whole(self, name: str, schema: pa.Schema, nullable: Collection[str]) -> pa.RecordBatch:
        batches = [checked(schema, nullable, each) for each in self._sections[name].batches]
        return one_batch(batches)

    def time(self) -> Time:
        assert self.plan is not None
        with reading_snapshot():
            time = time_of(self.plan)
            blank = time.dump()
            schema = self._sections["time"].schema if self._changed else blank.partitions.schema
            partitions = self._whole("time", schema, ("name", "strategy"))
            saved = SavedTime(integers(self._header["time"], blank.numbers, UNSET, END), partitions)
            rows = numbers_of(partitions["rows"], np.int64)
            if ((rows < 0) | (rows > MOST_COUNT)).any():
                raise ValueError("a partition's count of rows is out of range")
            return time.load(upgraded_time(self.plan, saved, self._changed) if self._changed else saved)

    def dumps(self) -> Dumps:
        assert self.plan is not None
        dumps = {}
        with reading_snapshot():
            for name, (empty,) in Shard(self.plan).dump().items():
                check = partial(checked, empty.schema.append(_KEY_GROUP), empty.schema.names[: len(self.plan.keys)])
                dumps[name] = mapped(
                    methodcaller("drop_columns", _KEY_GROUP.name), mapped(check, self._sections[name].batches)
                )
            for name, (empty,) in Tail(self.plan).dump().items():
                check = partial(checked, empty.schema, [each for each in empty.schema.names if each.startswith("key")])
                dumps[name] = mapped(check, self._sections[name].batches)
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
