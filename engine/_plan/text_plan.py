"""Gives a stage's text its types, which are settled from the log or handed on by the stage before."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from engine._arrow.columns import read_column, search_fields
from engine._arrow.rows import empty_batch
from engine._errors import InputError
from engine._kernels.text.times import NO_ORDER
from engine._plan.conventions import Conventions, marked_as_times
from engine._plan.date_order import Batches, date_order
from engine._plan.demands import Demands, call_demands, later_demands
from engine._plan.derivation import ColumnCall, without_spacing
from engine._plan.lineage import with_computed_columns
from engine._plan.measures import NUMERIC, ordered_by
from engine._plan.needs import spelling_of
from engine._plan.rows import RowRules
from engine._plan.text_types import TextSurvey, is_text_column
from engine._plan.timing import gap_column, time_columns
from engine._spec.combinations import merged_names
from engine._spec.options import STAGE_TIME, Options
from engine._spec.untyped_text import is_untyped
from engine._times.spelling import ColumnType, Meaning


def value_name(column: str) -> str:
    """Return the name under which a column of text is prepared in its settled type."""
    return f"{column} as a value"


class TextPlan:
    """Call `settle` or `inherit`, which set the types of the `rules`, and then `choose_conversions`."""

    def __init__(self, job: Options, rules: RowRules, conventions: Conventions, declared: frozenset[str]) -> None:
        self._job, self._rules, self.conventions, self._declared = job, rules, conventions, declared
        self._calls = rules.arguments.calls.values()
        self._demands = later_demands(job, rules.arguments)
        self._demands.add(call_demands(job, self._calls))
        self.summed = {name for each in self._calls if isinstance(each.aggregate, NUMERIC) for name in each.columns}
        self.undecided: frozenset[str] = frozenset()
        """The texts that the job computes with and that have shown no value. They are null until a batch `decides`."""
        self.converted: dict[str, Meaning] = {}
        """The columns of text that are converted as rows enter: for an aggregate, or to find their bad cells."""
        self.timed: set[str] = set()
        """The job's time columns that are text, and whose ticks an aggregate takes."""

    def settle(self, schema: pa.Schema, batches: Batches | None, *, is_new: bool) -> None:
        """Settle what the log's text holds, as far as the conventions have not. `is_new` means that they are blank."""
        job, rules, known = self._job, self._rules, self.conventions
        self._read_by(replace(known, text_types=_respelled(known.text_types, rules.arguments.computed)))
        if not known.settles_text:
            return
        if batches is not None and known.date_order == NO_ORDER:
            self._read_by(replace(self.conventions, date_order=date_order(job, batches, rules)))
        survey = self._survey(self._demands, self.conventions.text_types)
        self._read(survey, [empty_batch(schema)])
        if batches is not None and survey.undecided:
            self._read(survey, batches())
        elif is_new:
            # With only a schema to go by, text that is compared with a number is a mistake to report at once.
            survey.undecided -= survey.only_compared_with_numbers
        self.conventions = replace(self.conventions, text_types=survey.settled)
        self.undecided = frozenset(survey.undecided)
        types = dict.fromkeys(self.undecided, ColumnType("undecided")) | survey.settled
        rules.read_as(rules.spelling.with_types(marked_as_times(types, spelling_of(job))))

    def _read_by(self, conventions: Conventions) -> None:
        self.conventions = conventions
        self._rules.read_as(conventions.spelling(self._job))

    def _survey(self, demands: Demands, known: Mapping[str, ColumnType]) -> TextSurvey:
        rules, inherits = self._rules, self._job.time == STAGE_TIME
        columns = rules.arguments.sources, self.summed, self._declared, self._read_from_json()
        return TextSurvey(rules.spelling, demands, rules.expressions, known, *columns, inherits=inherits)

    def _read_from_json(self) -> set[str]:
        """Return the names of the texts that this stage reads out of JSON, and of its copies of those."""
        rules = self._rules
        found = {node.name for each in rules.expressions for node in each.root.descendants if node.reads_json}
        columns = (each.name for level in rules.derivation.levels for each in level if not each.is_lookup)
        for name, expression in [
            *((name, self._job.columns[name]) for name in columns),
            *rules.arguments.computed.items(),
        ]:
            if expression.root.reads_json or not found.isdisjoint(expression.root.copied):
                found.add(name)
        return found

    def _read(self, survey: TextSurvey, batches: Iterable[pa.RecordBatch]) -> None:
        # A later stage's survey relies on the inherited types, which differ within `columns` and after it.
        spelling = None if self._job.time == STAGE_TIME else survey.spelling
        survey.read(batches, lambda batch: self._rules.kept_rows(batch, survey.type_of, spelling))

    def decides(self, batch: pa.RecordBatch) -> bool:
        """Return whether these rows of the log show the type of one of `undecided`."""
        paths = [None if name in self._job.columns else search_fields(batch.schema, name) for name in self.undecided]
        if all(path and read_column(batch, path).null_count == len(batch) for path in paths):
            return False
        survey = self._survey(self._demands, self.conventions.text_types)
        with suppress(InputError):  # Preparing the batch reports what is wrong with it.
            self._read(survey, [batch])
        return not self.undecided.isdisjoint(survey.settled)

    def inherit(
        self,
        given: Mapping[str, ColumnType] | None,
        schema: pa.Schema,
        preview: Batches | None,
        later: Sequence[Options],
        *,
        awaits_text: bool,
    ) -> None:
        """Take the types of a later stage's columns from the stage before, or else from the saved conventions.

        The types of the text that the stage itself makes are settled from the `preview` of its input, if there is one.
        Text of which that shows no value has no type or, with `awaits_text`, is undecided.
        """
        job, rules = self._job, self._rules
        if given is not None:
            names = {*rules.needs.columns, *merged_names(job.aggregates)}
            types = {name: type for name, type in given.items() if name in names or job.keep is True}
            self.conventions = replace(self.conventions, text_types=types)
        inputs = self.conventions.spelling(job)
        within, after = with_computed_columns(job, rules.derivation, rules.arguments, inputs, rules.shadowing)
        rules.read_as(after, within)
        if preview is not None and (rules.computes or job.where or self._demands["typed"]):
            demands = later_demands(job, rules.arguments, later)
            demands.add(self._demands)
            survey, unseen = self._survey(demands, self.conventions.settled_in_rows), set[str]()
            with suppress(InputError):  # The plan, or the row at fault, reports the error in its own terms.
                self._read(survey, [empty_batch(schema)])
                if unseen := set(survey.undecided):
                    self._read(survey, preview())
            undecided = sorted(unseen | survey.undecided) if awaits_text else []
            made = dict.fromkeys(undecided, ColumnType("undecided")) | survey.settled
            self.conventions = replace(self.conventions, made_in_rows=made)
        if own := self.conventions.made_in_rows:
            visible = {name: type for name, type in own.items() if name not in rules.shadowing}
            rules.read_as(after.with_types({**after.types, **own}), within.with_types({**within.types, **visible}))

    def choose_conversions(self, computed: pa.Schema) -> None:
        """Fill in `converted` and `timed`, given the schema of the rows with their computed columns."""
        counted, settles_text = {*self.summed, gap_column(self._job)}, self.conventions.settles_text
        ordered = {name for call in self._calls for name in ordered_by(*call)}
        for name in sorted(name for name in self._demands["typed"] if is_text_column(computed, name)):
            type = self._rules.spelling.type_of(name)
            is_taken = name in counted or (name in ordered and not type.ordered_as_text)
            if self._job.time == STAGE_TIME and name in ordered - counted and is_untyped(name, self._rules.spelling):
                self._rules.untyped.append(name)
            elif name in time_columns(self._job).values():
                if is_taken and (settles_text or name in self.conventions.text_types):
                    self.timed.add(name)
            elif type.meaning is None and name in counted:
                self.converted[name] = "duration"  # The text has no type, and only durations can be summed.
            elif type.meaning is not None and type.is_converted:
                is_checked = settles_text and name in self._demands["checked"] and not type.ordered_as_text
                if is_taken or is_checked:
                    self.converted[name] = type.meaning

    def is_taken_as_value(self, call: ColumnCall) -> bool:
        """Return whether the call takes its last column converted from text. Its other columns stay as they are."""
        if not call.columns or ((last := call.columns[-1]) not in self.converted and last not in self.timed):
            return False
        is_ordered = bool(ordered_by(*call)) and not self._rules.spelling.type_of(last).ordered_as_text
        return is_ordered or isinstance(call.aggregate, NUMERIC)


def _respelled(types: Mapping[str, ColumnType], arguments: Iterable[str]) -> Mapping[str, ColumnType]:
    """Add each saved type under its argument's current name, which may be spaced otherwise than the saved one."""
    missing = {without_spacing(name): name for name in arguments if name not in types} if types else {}
    if not missing:
        return types
    saved = {without_spacing(name): type for name, type in types.items()}
    return {name: saved[key] for key, name in missing.items() if key in saved} | dict(types)
