"""Converts the text among an operator's operands to the type that the plan has settled, by its own log's rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from engine._arrow.rows import null_unless
from engine._arrow.types import Array, is_number, is_text, timestamp_type
from engine._spec.operands import READING, Reading, Takes, Value, report
from engine._spec.time_arithmetic import as_timestamps
from engine._spec.time_comparisons import duration_nanos, is_moment, literal_text
from engine._spec.tree import Node
from engine._spec.untyped_text import check_text_order, with_seconds
from engine._times.meanings import read_values
from engine._times.spelling import ColumnType, Spelling, TimeRules
from engine._times.values import NO_TIME, bad_cells, read_moments, without_guessing
from engine._times.zones import arrow_name


def inherited_type(copied: Sequence[str] | set[str], spelling: Spelling) -> ColumnType:
    """Return the type of values that are chosen from among these columns."""
    types = [spelling.type_of(name) for name in copied]
    is_time = bool(types) and all(each.is_time for each in types)
    settled = [each for each in types if each.meaning not in (None, "undecided")]
    if len({each.meaning for each in settled}) != 1:
        return ColumnType(is_time=is_time, is_json=any(each.is_json for each in types))
    return ColumnType(settled[0].meaning, all(each.ordered_as_text for each in settled), is_time)


@dataclass(frozen=True)
class Operation:
    takes: Takes
    operands: Sequence[Node]

    def apply(self, compute: Callable[..., Value], values: Sequence[Value], guards: Sequence[Array] = ()) -> Value:
        """Call `compute` with the converted values. `guards` may give the rows in which each of them is used."""
        reading = READING.get()
        has_text = self.takes is not Takes.TEXT and any(is_text(each.type) for each in values)
        if not (has_text or reading.spelling.has_other_rules):
            return compute(*values)
        shared = reading.spelling.rules_of(name for each in self.operands for name in each.columns)
        readings = [self._reading_of(position, reading, guards) for position in range(len(values))]
        try:
            values = self._converted(values, readings, is_across_logs=shared is None)
            if shared is None and self.takes is not Takes.TEXT:
                values = self._placed_in_time(values, readings)
                # Each time now has its own zone, which no other log's rules may replace.
                shared = TimeRules() if any(is_moment(each.type) for each in values) else None
            READING.set(reading._replace(spelling=reading.spelling.under(shared)))
            return compute(*values)
        finally:
            READING.set(reading)

    def _reading_of(self, position: int, reading: Reading, guards: Sequence[Array]) -> Reading:
        spelling = reading.spelling.under(reading.spelling.rules_of(self.operands[position].columns))
        return reading._replace(spelling=spelling, guards=(*reading.guards, *guards[position : position + 1]))

    def _converted(self, values: Sequence[Value], readings: Sequence[Reading], *, is_across_logs: bool) -> list[Value]:
        texts = [at for at, each in enumerate(values) if isinstance(each, pa.Array) and is_text(each.type)]
        beside_value = any(is_number(each.type) or pa.types.is_temporal(each.type) for each in values)
        if not texts or self.takes is Takes.TEXT:
            return list(values)
        if self.takes is Takes.ALIKE and not beside_value:
            times = [_known_type(self.operands[at], readings[at].spelling).is_time for at in texts]
            if len(texts) < 2 or not (is_across_logs and all(times)):
                return list(values)
        needs_values = beside_value or self.takes is Takes.VALUES
        types = {at: _type_of(self.operands[at], values[at], readings[at], needs_values) for at in texts}
        if not needs_values and self.takes is Takes.ORDER and not readings[0].spelling.guesses_order:
            values, types = self._in_common_type(values, types)
        if not needs_values and self._keeps_text(values, types):
            return list(values)
        converted = list(values)
        for at, type in types.items():
            if type.meaning is not None and type.is_converted:
                READING.set(readings[at])
                converted[at], bad = read_values(
                    self.operands[at].name, values[at], type.meaning, readings[at].spelling
                )
                report(bad)
        return converted

    def _in_common_type(
        self, values: Sequence[Value], types: dict[int, ColumnType]
    ) -> tuple[list[Value], dict[int, ColumnType]]:
        """Give texts that are put in order one type. Text with no type of its own takes that of the others."""
        values, types = list(values), dict(types)
        untyped = [at for at, type in types.items() if not type.is_converted]
        typed = next((type for type in types.values() if type.is_converted and not type.ordered_as_text), None)
        for at in untyped:
            if typed is not None:
                values[at], types[at] = with_seconds(values[at]) if typed.meaning == "duration" else values[at], typed
            elif types[at].meaning is None and not any(each.is_time for each in types.values()):
                check_text_order(self.operands[at].name, values[at], READING.get().guards)
        return values, types

    def _keeps_text(self, values: Sequence[Value], types: dict[int, ColumnType]) -> bool:
        meanings = [each.meaning for each in types.values()]
        if "undecided" in meanings:
            return False
        if self.takes is not Takes.SUM:
            return "text" in meanings or all(each.ordered_as_text or not each.is_converted for each in types.values())
        lengths = meanings.count("duration") + sum(duration_nanos(literal_text(each)) is not None for each in values)
        times = sum(each.is_time or each.meaning in ("instant", "wall time") for each in types.values())
        are_numbers = all(each.meaning == "number" and not each.ordered_as_text for each in types.values())
        return not ((lengths and lengths + times == 2) or (are_numbers and len(types) == 2))

    def _placed_in_time(self, values: Sequence[Value], readings: Sequence[Reading]) -> list[Value]:
        """Turn wall times and epoch numbers of different logs into timestamps, each by its own log's rules."""
        spellings = [each.spelling for each in readings]
        are_times = all(_known_type(*pair).is_time for pair in zip(self.operands, spellings, strict=True))
        units_differ = len({each.unit for each in spellings}) > 1
        if not (any(is_moment(each.type) for each in values) or (are_times and units_differ)):
            return list(values)
        placed = list(values)
        for at, (value, spelling) in enumerate(zip(values, spellings, strict=True)):
            READING.set(readings[at])
            if isinstance(value, pa.Scalar) or (is_text(value.type) and self.takes is Takes.SUM):
                continue
            if is_text(value.type) or (is_number(value.type) and spelling.unit):
                placed[at] = as_timestamps(value, value, self.operands[at].name)
            elif pa.types.is_timestamp(value.type) and not value.type.tz and spelling.zone:
                ticks, unit, _ = read_moments(value, without_guessing(spelling))
                report(bad_cells(self.operands[at].name, value, ticks.valid, NO_TIME))
                placed[at] = ticks.to_arrow().view(timestamp_type(unit, arrow_name(spelling.zone)))
        return placed


def _known_type(operand: Node, spelling: Spelling) -> ColumnType:
    return spelling.types.get(operand.name) or inherited_type(operand.copied, spelling)


def _type_of(operand: Node, texts: Array, reading: Reading, needs_values: bool) -> ColumnType:
    known = _known_type(operand, reading.spelling)
    if reading.survey is None:
        return known
    for guard in reading.guards:
        texts = null_unless(texts, guard)
    return reading.survey(operand.name, texts, needs_values, known._replace(rules=reading.spelling.rules))
