"""A join fitted to the types of its two logs."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, nulls_of, numbers_of, validity
from engine._arrow.layouts import plain_type
from engine._arrow.rows import empty_batch, plain
from engine._arrow.types import INT64, Array, timestamp_type
from engine._errors import InputError, suggest
from engine._join.column_types import condition_spelling, types_for_then
from engine._join.conjuncts import Conjuncts, conjuncts_of
from engine._join.sides import ROW, SUFFIX, JoinSide, Projection, follows_order
from engine._join.store import saved_schema
from engine._plan.keys import IncomparableError, KeyMatch
from engine._plan.needs import needs_of, spelling_of
from engine._plan.outputs import check_condition
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET, Timing, finest
from engine._sources.schemas import cast_column
from engine._spec.combinations import BOUNDS
from engine._spec.joins import LEFT, RIGHT, SIDES, JoinOptions
from engine._spec.matches import Asof, Interval, durations_of
from engine._spec.options import STAGE_TIME, Options
from engine._spec.quantities import NANOS, Duration
from engine._spec.windows import Tumbling, Window, length_of, overlaps, stride_of
from engine._times.reader import TimeReader

ORDER = (STAGE_TIME, f"{ROW} left", f"{ROW} right")
"""The last columns of joined rows on their way to `then`. The second and third are there if `follows_order`."""
_ENTRIES_AT_ONCE = 1 << 18


class Origin(NamedTuple):
    """Where a column of the joined rows comes from."""

    kind: str
    """ "key", "side" or "bound"."""
    position: int
    side: int = LEFT


class JoinPlan:
    """A join's columns and times, shared by threads. Its ticks are as fine as those of either side."""

    def __init__(
        self,
        join: JoinOptions,
        sides: Sequence[JoinSide],
        later: Options | None = None,
        *,
        suffix: str = SUFFIX,
        feeds_state: bool = False,
        step_name: str = "",
    ) -> None:
        """`later` is the job of `then`. Without one, `feeds_state` says that a later step needs the watermark.

        `step_name` has the words by which an error in a row refers to the join, if that is a step of a flow.
        """
        self._suffix, self.step_name = suffix, step_name
        self.join, self.sides, self._projections = join, sides, [side.projection for side in sides]
        self.is_settled = all(side.is_settled for side in sides)
        self.keys = [_key_match(sides, position) for position in range(len(join.left.key))]
        self._plan_times(sides)
        self._keeps_times = self.window is not None and later is not None
        """A held row has the time of its window, and `then` needs its own."""
        self.stored = [self._stored_schema(projection) for projection in self._projections]
        self._types = [projection.schema.types for projection in self._projections]
        self.shows_right = join.how not in ("semi", "anti")
        self.shows_unmatched = join.how in ("left", "full", "anti"), join.how in ("right", "full")
        named = self._origins_by_name()
        self.columns = {name: at for name, at in named.items() if self.shows_right or at.side == LEFT}
        self.schema = pa.schema([(name, self.type_of(origin)) for name, origin in self.columns.items()])
        is_whole = all(side.is_typed for side in sides)
        self.tested = self._tested_columns(named) if is_whole else {}
        self.spelling = condition_spelling(sides, self.tested, self.timing.zone)
        if is_whole and join.condition is not None:
            rows = empty_batch(pa.schema([(name, self.type_of(origin)) for name, origin in self.tested.items()]))
            check_condition("condition", join.condition, join.condition.evaluate(rows, self.spelling))
        self.is_ordered = follows_order(join)
        self.later = None if later is None else self._plan_later(later, sides, is_whole=is_whole)
        self.used_later = [name for name in self.columns if self.later and name not in self.later.unused]
        looks_forward = isinstance(join.match, Asof) and join.match.looks_forward
        self.left_rows_hold_time_back = looks_forward and (later is not None or feeds_state)
        """Whether a left row may wait beyond both watermarks, so that the join's own watermark must wait for it."""

    def _plan_times(self, sides: Sequence[JoinSide]) -> None:
        match, timed = self.join.match, [side.plan.timing for side in sides if side.has_times]
        if len({timing.zone is None for timing in timed}) > 1:
            left, right = (_times_phrase(side) for side in sides)
            raise InputError(
                f"The left side's {left}, and the right side's {right}, so the two cannot be compared. "
                "Set time_zone on the side that has none, to the zone in which its times were written."
            )
        unit = finest(["s", *(timing.unit for timing in timed)])
        zone = next((timing.zone for timing in timed), "UTC")
        finest_duration = min(
            (each.nanos for each in durations_of(match) if each.nanos), key=_coarseness, default=10**9
        )
        self.window = match if isinstance(match, Window) else None
        clock = _clock_job(self.window or Tumbling(Duration(_coarseness(finest_duration))))
        reader = TimeReader("time", timestamp_type(unit, zone), None, spelling_of(clock))
        self.timing = timing = Timing(clock, {"time": reader}, None)
        self._ticks = [side.plan.timing.tick for side in sides]
        self.low, self.high = (
            (timing.span(match.low), timing.span(match.high)) if isinstance(match, Interval) else (0, 0)
        )
        overlap = length_of(self.window) // stride_of(self.window) + 1 if self.window and overlaps(self.window) else 1
        self.rows_at_once = max(_ENTRIES_AT_ONCE // overlap, 1) if self.window else END

    def _stored_schema(self, projection: Projection) -> pa.Schema:
        keys = [plain_type(key.type) for key in self.keys]
        types = [*keys, *projection.stored.types[len(keys) :]]
        types[len(projection.schema) : len(projection.schema)] = [INT64] * self._keeps_times
        return pa.schema([(f"key{n}" if n < len(keys) else f"column{n}", type) for n, type in enumerate(types)])

    def _origins_by_name(self) -> dict[str, Origin]:
        left, right = self._projections
        named = {name: Origin("key", position) for position, name in enumerate(self.join.left.key)}
        named |= {name: Origin("side", left.schema.get_field_index(name)) for name in left.shown}
        bounds = {name: Origin("bound", position) for position, name in enumerate(BOUNDS)} if self.window else {}
        if taken := [name for name in bounds if name in named]:
            raise InputError(f"The join adds {taken[0]}, which the left side has too. Leave that one out of its keep.")
        own = set(right.shown)
        for name in right.shown:
            free = name
            while free in named or free in bounds or (free != name and free in own):
                free += self._suffix
            named[free] = Origin("side", right.schema.get_field_index(name), RIGHT)
        return named | bounds

    def type_of(self, origin: Origin) -> pa.DataType:
        if origin.kind == "side":
            return self._types[origin.side][origin.position]
        return self.keys[origin.position].type if origin.kind == "key" else self.timing.type

    def _tested_columns(self, named: dict[str, Origin]) -> dict[str, Origin]:
        """Find the condition's columns among the joined rows, those that are not kept, and `left.x` and `right.x`."""
        if (condition := self.join.condition) is None:
            return {}
        known = dict(named)
        for side, projection in enumerate(self._projections):
            for position, name in enumerate(projection.schema.names):
                origin = Origin("key", position) if position < len(self.keys) else Origin("side", position, side)
                for spelled in (name, f"{SIDES[side]}.{name}", name + self._suffix * side):
                    known.setdefault(spelled, origin)
        for name, place in (condition.columns or {}).items():
            if name not in known:
                raise InputError(
                    f"The condition reads {name!r}, which neither side has. {suggest(name, named)}{place.pointer()}"
                )
        return {name: known[name] for name in (named if condition.columns is None else condition.columns)}

    def _plan_later(self, job: Options, sides: Sequence[JoinSide], *, is_whole: bool) -> Plan:
        schema = self.schema.append(pa.field(STAGE_TIME, self.timing.type))
        if not is_whole:  # The columns of a side that never came are null.
            needs = needs_of(job).given(schema.names.__contains__)
            schema = pa.schema([*schema, *((name, pa.null()) for name in needs.required if name not in schema.names)])
        try:
            return Plan(job, schema, given=types_for_then(sides, self.columns, self.timing.zone))
        except InputError as error:
            if not is_whole:
                return Plan.blank(job, zoned=self.timing.zone is not None)
            raise InputError(f"In then: {error}".replace("The input has", "The joined rows have", 1)) from None

    @cached_property
    def conjuncts(self) -> Conjuncts:
        assert self.join.condition is not None
        return conjuncts_of(self.join.condition, {name: origin.side for name, origin in self.tested.items()})

    @property
    def no_results(self) -> pa.Table:
        return pa.Table.from_batches([], self.schema) if self.later is None else self.later.no_windows

    @property
    def schema_for_then(self) -> pa.Schema:
        """The schema of the joined rows on their way to a stage that can tell their order."""
        hidden = zip(ORDER, (self.timing.type, INT64, INT64), strict=True)
        return pa.schema([*((name, self.schema.field(name).type) for name in self.used_later), *hidden])

    @property
    def key_of_then(self) -> list[str]:
        """The columns of that stage's key that the joined rows have. Rows that differ in them need no order."""
        assert self.later is not None
        return [name for name in self.later.job.key if name in self.used_later and name not in self.later.job.columns]

    def can_match(self, watermarks: Sequence[int]) -> bool:
        """Whether the types of each side are known, or never will be because its log has ended."""
        both = zip(self.sides, watermarks, strict=True)
        return self.is_settled or all(side.is_settled or watermark == END for side, watermark in both)

    def in_ticks(self, side: int, time: int) -> int:
        """Convert a time of one side to the join's ticks."""
        return time if time in (UNSET, END) else min(max(time * self._ticks[side] // self.timing.tick, UNSET), END - 1)

    def admitted(self, side: int, rows: pa.RecordBatch) -> tuple[pa.RecordBatch, Int64s]:
        """Return the columns to store of rows that begin with their time, and the times in the join's ticks."""
        times, *columns = rows.columns[: len(self._projections[side].with_times)]
        ticks = numbers_of(times, np.int64)
        if (factor := self._ticks[side] // self.timing.tick) > 1:
            ticks = ticks * factor
        for position in range(len(self.keys)):
            columns[position] = self.widened(side, position, columns[position])
        if self._keeps_times:
            columns.insert(self.time_position(side), int64_array(ticks))
        return pa.record_batch(columns, names=self.stored[side].names) if columns else rows.select([]), ticks

    def check_times(self, side: int, times: Int64s) -> None:
        """Raise InputError if the join cannot count these times of one side in its own ticks."""
        self._scaled(side, times, max(self._ticks[side] // self.timing.tick, 1))

    def readmitted(self, side: int, held: pa.RecordBatch, earlier: "JoinPlan") -> pa.RecordBatch:
        """Bring dumped rows of an earlier plan to this plan's columns, key types and ticks. New columns are null."""
        *before, times, matched = held.columns
        factor, types = earlier.timing.tick // self.timing.tick, self.stored[side].types
        keys, names = len(self.keys), self._projections[side].schema.names
        carried = dict(zip(earlier._projections[side].schema.names[keys:], before[keys:], strict=False))
        columns = [self.widened(side, position, before[position]) for position in range(keys)]
        columns += (
            plain(cast_column(carried[name], type)) if name in carried else nulls_of(len(held), type)
            for name, type in zip(names[keys:], types[keys:], strict=False)
        )
        hidden = before[earlier.time_position(side) :]
        if self._keeps_times:
            hidden[0] = int64_array(self._scaled(side, numbers_of(hidden[0], np.int64), factor))
        ticks = numbers_of(times, np.int64)
        if self.window is None:
            ticks = self._scaled(side, ticks, factor)
        elif factor > 1:  # A window join holds a row at the last tick of its window.
            ticks = self._scaled(side, ticks + 1, factor) - 1
        columns += [*hidden, int64_array(ticks), matched]
        return pa.RecordBatch.from_arrays(columns, schema=saved_schema(self.stored[side]))

    def _scaled(self, side: int, times: Int64s, factor: int) -> Int64s:
        if not (factor > 1 or self.window) or not len(times):
            return times
        lowest, highest = _core.extent(int64_array(times))
        if lowest * factor < self.timing.lowest or highest * factor > self.timing.highest:
            raise InputError(
                f"The {SIDES[side]} side has a time that the join cannot count in {self.timing.unit}, as it must. "
                "Check the unit of its times, or set such rows aside with valid_range."
            )
        return times * factor if factor > 1 else times

    def time_position(self, side: int) -> int:
        """Return the position, among the stored columns, of the rows' own times in a window join."""
        return len(self._projections[side].schema)

    def widened(self, side: int, position: int, keys: Array) -> Array:
        """Convert keys to the type in which they are held and shown, which must fit the keys of both sides."""
        match = self.keys[position]
        try:
            widened = match.widened(keys)
            if widened.null_count > keys.null_count:
                lost = np.flatnonzero(validity(keys) & ~validity(widened))[0]
                raise pa.ArrowInvalid(f"{keys[int(lost)].as_py()!r:.80}")
            if pa.types.is_temporal(match.compared):  # Text may turn out to be times of the other kind.
                match.comparable(keys)
        except pa.ArrowException as error:
            names = self.join.left.key[position], self.join.right.key[position]
            raise InputError(
                f"The left key {names[LEFT]!r} and the right key {names[RIGHT]!r} are compared as {match.compared}, "
                f"which cannot hold a value of the {SIDES[side]} side: {error}. Give both one type, in columns."
            ) from None
        return widened

    def key_arrays(self, columns: pa.RecordBatch) -> list[Array]:
        """Return the keys of stored columns as the kernels compare them."""
        return [match.comparable(columns.column(position)) for position, match in enumerate(self.keys)]

    def complete_to(self, left: int, right: int) -> int:
        """Return the time before which no joined row is yet to come, unless `left_rows_hold_time_back`."""
        match, both = self.join.match, min(left, right)
        if both in (UNSET, END):
            return both
        if isinstance(match, Asof):
            return left if match.looks_forward else both
        if self.window is not None:
            starts: Any = self.timing.windows_after(both)[0]
            return min(both, int(starts[0])) if len(starts) else both
        time = min(left, END if right == END else right - self.high)
        if self.shows_unmatched[RIGHT]:
            time = min(time, right, END if left == END else left + self.low)
        return min(max(time, UNSET), END - 1)


@lru_cache(maxsize=16)
def _clock_job(window: Window) -> Options:
    """Return a job on one column of times, which works out a join's tick and its windows."""
    return Options(time="time", window=window, aggregates={})


def _coarseness(nanos: int) -> int:
    """Return the longest tick, in nanoseconds, of which this duration is a whole number."""
    return next(NANOS[unit] for unit in ("s", "ms", "us", "ns") if nanos % NANOS[unit] == 0)


def _times_phrase(side: JoinSide) -> str:
    return f"times in {side.plan.job.time!r} {'have no zone' if side.plan.timing.zone is None else 'are instants'}"


def _key_match(sides: Sequence[JoinSide], position: int) -> KeyMatch:
    left, right = (side.projection.schema.field(position) for side in sides)
    guessed = any(
        side.plan.conventions.guesses_types and key.name not in side.plan.job.columns
        for side, key in zip(sides, (left, right), strict=True)
    )
    try:
        return KeyMatch(left.type, right.type, guessed=guessed)
    except IncomparableError:
        raise InputError(
            f"The left key {left.name!r} has the type {left.type}, and the right key {right.name!r} has {right.type}, "
            "so the two cannot be compared. Convert one in its side's columns, with int(), str() or time()."
        ) from None
