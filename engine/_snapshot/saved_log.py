"""The part of a snapshot that belongs to one log: its plan, its time and its counts."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import numbers_of
from engine._arrow.rows import one_batch
from engine._operators.windows import Windows
from engine._plan.conventions import Learned
from engine._plan.lookups import with_tables_read
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.counts import Counts
from engine._run.intake import FINISH, Advance
from engine._run.log_state import LogState
from engine._run.repeats import ClockChangeState, empty_clock_changes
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
from engine._snapshot.container import Section
from engine._snapshot.lanes import realigned, value_types, without_state
from engine._snapshot.upgrade import (
    READS_MORE,
    Probe,
    is_unsettled,
    not_upgradable,
    upgraded_header,
    upgraded_schema,
    upgraded_time,
)
from engine._snapshot.withdrawals import check_withdrawals
from engine._spec.changes import as_it_began, new_aggregates, value_of
from engine._spec.combinations import merged_names
from engine._spec.options import Options, describe
from engine._spec.quantities import Instant

OTHER_COLUMNS = (
    "the key, a column that then takes, or the rows that a join or a step holds would have other columns or types"
)
LOG_SECTIONS = ("input", "time", "courses")
_MOST_NANOS = 2**63 * 10**9


def saved_form(log: LogState) -> tuple[dict[str, Any], dict[str, Section]]:
    """Return the log's part of the header, and its sections."""
    header: dict[str, Any] = {"job": describe(log.job), "ended": log.time.watermark == END}
    if log.provisional or not log.is_typed:
        header |= {"provisional": log.provisional, "moves": [[name, at.nanos, at.zoned] for name, at in log.advances]}
    if not log.is_typed:
        return header, {}
    numbers, partitions = log.time.dump()
    header |= {
        "from_files": log.plan.from_files,
        **log.plan.learned.to_json(),
        "tick": log.plan.timing.unit,
        "bound_tick": log.plan.timing.bound_unit,
        "value_types": value_types(log.plan),
        "time": numbers,
        "counts": log.counts._asdict(),
    }
    sections = {
        "input": Section(log.plan.schema.remove_metadata(), []),
        "time": Section(partitions.schema, [partitions]),
    }
    if log.clock_changes is not None:
        sections["courses"] = Section(log.clock_changes.schema, [log.clock_changes])
    return header, sections


class SavedLog:
    """Checks what was saved of a log against the job that now reads it.

    The job's aggregates are part of its plan, so the section `windows`, if it is there, is brought to that plan too.
    """

    def __init__(
        self,
        job: Options,
        header: Any,
        sections: dict[str, Section],
        upgrade: bool,
        probe: Probe | None,
        has_other_steps: bool,
    ) -> None:
        """If a flow `has_other_steps` than it had, it may read other columns under the same options."""
        self._header, self._sections, self._may_upgrade, self._probe = header, sections, upgrade, probe
        with reading_snapshot():
            saved_job = typed(header["job"], dict, "the job")
            self._changed = check_same_job(describe(job), saved_job, "snapshot", upgrade=upgrade)
            self._changed |= {"steps"} if has_other_steps else set()
            self._job = as_it_began(job, saved_job)

    def state(self) -> LogState:
        plan = self._plan() if "input" in self._sections or "tick" in self._header else None
        with reading_snapshot():
            provisional = self._header.get("provisional")
            advances = [_parse_advance(*each) for each in self._header["moves"]] if provisional or plan is None else []
            if plan is None:
                log = LogState.begin(self._job, None, advances)
            else:
                counts = Counts(**integers(self._header["counts"], Counts._fields))
                if counts.accepted < 0:
                    raise ValueError("its counts of rows do not add up")
                log = LogState(
                    self._job, plan, self._time(plan), counts, self._clock_changes(plan), True, provisional, advances
                )
            if self._header.get("ended"):
                log.status = log.intake.scan(FINISH).status
            return log

    def _plan(self) -> Plan:
        job, header = (
            with_tables_read(self._job),
            self._header,
        )  # What is wrong with a table is no damage to the snapshot.
        with reading_snapshot():
            schema = self._sections["input"].schema
            if not (self._changed or is_unsettled(header)):
                from_files = typed(header["from_files"], bool, "from_files")
                plan = Plan(job, schema, from_files=from_files, learned=Learned.from_json(job, header))
                if plan.timing.unit != header["tick"]:
                    raise ValueError("its times are not in the job's unit")
                try:
                    self._realign_windows(plan, ())
                    return plan
                except KeyError:
                    if header["job"]["aggregates"] == describe(job)["aggregates"]:
                        raise
                # What looked like other spacing, as in `a-b` and `a - b`, was a column's name and an expression.
                self._changed = {"aggregates"}
                if not self._may_upgrade:
                    raise needs_upgrade(f"aggregates was {header['job']['aggregates']}", "snapshot")
            reads_more = is_unsettled(header) or self._changed & READS_MORE
        return self._upgraded_plan(job, schema, self._probe() if reads_more and self._probe else None)

    def _upgraded_plan(self, job: Options, schema: pa.Schema, fresh: Plan | None) -> Plan:
        """Plan the changed job, and convert the saved windows. A fault of that job is not reported as damage."""
        with reading_snapshot():
            new = new_aggregates(describe(job), self._header["job"])
            header = self._header = upgraded_header(job, self._header, self._changed, new, fresh)
            schema, types = upgraded_schema(job, schema, fresh), dict(header.get("value_types", {}))
            added = set(Learned.from_json(job, header).conventions.added)

        def planned() -> Plan:
            header["conventions"]["added"] = [name for name in job.aggregates if name in added | new]
            return Plan(job, schema, from_files=bool(header["from_files"]), learned=Learned.from_json(job, header))

        plan = planned()
        if (windows := self._sections.get("windows")) is not None:
            if lacking := without_state(plan, Windows(plan).state().schema, windows.schema, types) - new:
                new |= lacking
                plan = planned()
            if merged := new.intersection(merged_names(plan.later[0].aggregates) if plan.later else ()):
                raise not_upgradable(f"then merges the states of {min(merged)!r}, which would be of another kind")
            check_withdrawals(job, windows, self._changed, new.intersection(value_of(header["job"]["aggregates"])))
        if plan.timing.unit != header["tick"] or (plan.later and plan.timing.bound_unit != header["bound_tick"]):
            raise not_upgradable(f"the job would count time in finer ticks than it has so far ({header['tick']})")
        try:
            self._realign_windows(plan, new)
        except KeyError:
            raise not_upgradable(OTHER_COLUMNS) from None
        plan.sample = None if fresh is None else fresh.sample
        return plan

    def _realign_windows(self, plan: Plan, new: Collection[str]) -> None:
        if (windows := self._sections.get("windows")) is not None:
            self._sections["windows"] = realigned(windows, Windows(plan).state().schema, plan.rules.is_column, new)

    def _clock_changes(self, plan: Plan) -> ClockChangeState | None:
        if (blank := empty_clock_changes(plan)) is None or "ambiguous" in self._changed:
            return blank
        if self._changed and self._sections["courses"].schema != blank.schema:
            return blank
        return self._checked_section("courses", blank.schema, ["partition"])

    def _checked_section(self, name: str, schema: pa.Schema, nullable: Collection[str]) -> pa.RecordBatch:
        return one_batch([checked(schema, nullable, each) for each in self._sections[name].batches])

    def _time(self, plan: Plan) -> Time:
        time = time_of(plan)
        blank = time.dump()
        schema = self._sections["time"].schema if self._changed else blank.partitions.schema
        partitions = self._checked_section("time", schema, ("name", "strategy"))
        saved = SavedTime(integers(self._header["time"], blank.numbers, UNSET, END), partitions)
        rows = numbers_of(partitions["rows"], np.int64)
        if ((rows < 0) | (rows > MOST_COUNT)).any():
            raise ValueError("a partition's count of rows is out of range")
        return time.load(upgraded_time(plan, saved, self._changed) if self._changed else saved)


def _parse_advance(name: Any, nanos: object, zoned: object) -> Advance:
    at = Instant(typed(nanos, int, "a time"), typed(zoned, bool, "a time's zone"))
    if name not in ("clock", "watermark") or abs(at.nanos) > _MOST_NANOS:
        raise ValueError("a move of time is not valid")
    return name, at
