"""Settles one type for each text that a job computes with, from its first values in the rows that count."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.columns import column_type, read_column, search_fields
from engine._arrow.rows import plain
from engine._arrow.types import Array, is_text, logical_type
from engine._plan.demands import Demands
from engine._spec.expressions import Expression
from engine._times.meanings import kind_of_times, meaning_of_texts, without_null_words
from engine._times.spelling import ColumnType, Meaning, Spelling, TimeRules
from engine._times.values import are_numbered_dates, read_moments

_SAMPLE_VALUES = 1024
_ISO_DAY = "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"
_CODE = r"^(0[0-9]|\+|-?[0-9]{16,}$)"
"""Matches digits that a float would not give back as they are written."""
_UNDECIDED = ColumnType("undecided")


def is_text_column(schema: pa.Schema, name: str) -> bool:
    path = search_fields(schema, name)
    return path is not None and is_text(logical_type(column_type(schema, path)))


class TextSurvey:
    """Runs expressions over some rows, and settles each text that they or the aggregates compute with."""

    def __init__(
        self,
        spelling: Spelling,
        demands: Demands,
        expressions: Collection[Expression],
        known: Mapping[str, ColumnType],
        sources: Mapping[str, str] | None = None,
        summed: Collection[str] = (),
        declared: Collection[str] = (),
        from_json: Collection[str] = (),
        *,
        inherits: bool = False,
    ) -> None:
        """`demands` are those on the computed rows. `known` types stay, and `declared` columns are the user's text.

        `sources` is as in `CallColumns`. If the survey `inherits`, it settles only text that no earlier stage has.
        `from_json` names the texts that the expressions read out of JSON.
        """
        self._demands, self._sources, self._summed, self._declared = demands, sources or {}, summed, declared
        self._inherits, self._given, self._from_json = inherits, spelling, from_json
        counted = demands["counted"].union(*(each.uses.counted for each in expressions))
        bounded = demands["bounded"].union(*(each.uses.bounded for each in expressions))
        self._counted, self.only_compared_with_numbers = counted | bounded, bounded - counted
        self.settled = dict(known)
        self.spelling = spelling.with_types(ChainMap(self.settled, dict(spelling.types)))
        """The types as far as they are settled at any moment."""
        self.undecided: set[str] = set()
        self._null_words: set[str] = set()
        """The undecided columns that have shown only words such as NA, which are text unless values follow."""

    def read(self, batches: Iterable[pa.RecordBatch], compute: Callable[[pa.RecordBatch], pa.RecordBatch]) -> None:
        """Read batches until all is settled. `compute` evaluates the expressions, with `type_of` as their survey."""
        for batch in batches:
            self.undecided.clear()
            rows = compute(batch)
            for name in sorted(self._demands["typed"]):
                # The rows that a call's own `where` lets through may come much later, and a time column is known.
                source = self._sources.get(name, name)
                shown = source if self._given.type_of(source).is_time else name
                if is_text_column(rows.schema, name):
                    texts = read_column(rows, search_fields(rows.schema, shown) or ())
                    self.type_of(name, texts, name in self._counted, self._given.type_of(name))
            if not self.undecided:
                return
        self.settled |= dict.fromkeys(sorted(self._null_words & self.undecided), ColumnType("text"))
        self.undecided -= self._null_words

    def type_of(self, name: str, texts: Array, needs_values: bool, known: ColumnType) -> ColumnType:
        """Return the type of a text, settling it if these values tell. This method is a `Survey`."""
        if self._inherits and (known.meaning is not None or known.is_time):
            return known
        rules = known.rules if self._inherits else None
        is_json = known.is_json or name in self._from_json
        if name not in self.settled and (type := self._judged(name, texts, needs_values, is_json, rules)) is not None:
            self.settled[name] = type._replace(rules=rules)
        if name not in self.settled:
            self.undecided.add(name)
        return self.settled.get(name, _UNDECIDED)

    def _judged(
        self, name: str, column: Array, needs_values: bool, is_json: bool, rules: TimeRules | None
    ) -> ColumnType | None:
        spelling, source = self._given.under(rules), self._sources.get(name, name)
        needs_values = needs_values or name in self._counted
        is_time, is_declared = spelling.type_of(source).is_time, source in self._declared
        if is_declared and not (needs_values or is_time):
            return ColumnType("text")
        present = plain(column).drop_null()
        texts = without_null_words(present)[:_SAMPLE_VALUES]
        if not len(texts):
            if len(present) and not (needs_values or is_time):
                self._null_words.add(name)
            return None
        meaning = _of_time_column(texts, spelling) if is_time else None
        if is_time and meaning is None:
            return None
        meaning = meaning or meaning_of_texts(texts, spelling, may_be_words=not needs_values)
        if is_json and meaning == "number" and not pc.match_substring_regex(texts, _CODE).true_count:
            return ColumnType(meaning, False, is_time)  # JSON has no schema which says that these digits are text.
        # Digits are text by their source's schema until the job does arithmetic, and ISO dates are in order as text.
        are_days = not is_time and not pc.match_substring_regex(texts, _ISO_DAY).false_count
        as_text = not needs_values if meaning == "number" else (are_days or is_declared) and name not in self._summed
        return ColumnType(meaning, as_text, is_time)


def _of_time_column(texts: Array, spelling: Spelling) -> Meaning | None:
    """Dates whose order is in doubt are times too, so that their error names the cause."""
    is_readable = read_moments(texts, spelling).ticks.valid.any() or are_numbered_dates(texts).any()
    return kind_of_times(texts, spelling) if is_readable else None
