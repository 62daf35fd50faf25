"""Traces what formulas, `having`, `rank`, `then` and a join's condition compute with back to the columns of the log."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self, Unpack

from engine._plan.derivation import CallColumns, ColumnCall
from engine._plan.measures import NUMERIC, ordered_by
from engine._plan.timing import gap_column
from engine._spec.aggregates import First, Last, Max, MaxBy, Merge, Min, MinBy, condition_of
from engine._spec.attributes import set_attributes
from engine._spec.expressions import Expression
from engine._spec.formulas import formulas_of, part_name
from engine._spec.option_values import Changes
from engine._spec.options import Options, stages_after

COPYING = (First, Last, Min, Max, MinBy, MaxBy)
"""The aggregates whose result is one of the values of their first column."""
ANY_COLUMN = "\0any"
"""Stands for the columns that a pyarrow expression reads, which it does not tell."""
_OF_EXPRESSIONS = ("numbers", "ranked", "worded", "typed", "counted", "bounded")


class Demands(defaultdict[str, set[str]]):
    """The names of columns, by their use.

    The uses are those of `Uses`, and two more. A column is "read" if its value matters in any way, and "checked" if a
    bad cell in it matters in every row. A flow adds three. A column is among the "labels" if it tells rows apart,
    "wanted" if it must be carried in case the rows have it, and "required" if they must have it.
    """

    def __init__(self, *_: object) -> None:
        super().__init__(set)

    @classmethod
    def of(cls, expression: Expression | None) -> Self:
        found = cls()
        if expression is not None:
            found.update({use: set(getattr(expression.uses, use)) for use in _OF_EXPRESSIONS})
            found["checked"] = expression.uses.typed & expression.root.always_read
            found["read"] = set([ANY_COLUMN] if expression.columns is None else expression.columns)
        return found

    def add(self, other: "Demands") -> None:
        for use, names in other.items():
            self[use] |= names

    def ask(self, names: Iterable[str], *uses: str) -> None:
        for use in uses:
            self[use].update(names)

    def uses_of(self, name: str) -> list[str]:
        return [use for use, names in self.items() if name in names]

    def renamed(self, names_for: Callable[[str], Iterable[str]]) -> "Demands":
        found = Demands()
        found.update({use: {new for name in names for new in names_for(name)} for use, names in self.items()})
        return found


class SideJob(Options):
    """A job with the demands of a join or a flow on its columns, which no option expresses."""

    demands: Demands

    @classmethod
    def of(cls, job: Options, demands: Demands) -> Self:
        made = cls.__new__(cls)
        set_attributes(made, **vars(job) | {"demands": demands})
        return made

    def replace(self, **options: Unpack[Changes]) -> Self:
        return self.of(super().replace(**options), self.demands)


def wanted_by(job: Options) -> list[str]:
    """Return the columns that a flow wants of this job's rows. ANY_COLUMN stands for all of them."""
    return sorted(job.demands.get("wanted", ())) if isinstance(job, SideJob) else []


def later_demands(job: Options, arguments: CallColumns, later: Sequence[Options] = ()) -> Demands:
    """Return what formulas, `having`, `rank` and `then` ask of the columns that the job's windows take."""
    if isinstance(job, SideJob):
        return job.demands.renamed(lambda name: [name])
    found = _of_results(job, later or stages_after(job), arguments.calls)
    # A key stays a label unless it is plainly a number, and a result that meets text keeps the type that it has.
    found["ranked"] -= set(job.key)
    found["worded"] = set()
    return found


def stage_demands(stages: Sequence[Options]) -> Demands:
    """Return what these stages of `then` ask of the rows that the first of them takes."""
    stage, found = stages[0], Demands()
    # An argument is a column's name if the rows have such a column, and otherwise an expression.
    for is_column in (True, False):
        arguments = CallColumns(stage, lambda name, answer=is_column: answer)  # type: ignore[misc]
        own = _of_results(stage, stages[1:], arguments.calls)
        own.add(call_demands(stage, arguments.calls.values()))
        found.add(through_columns(own, arguments.computed))
    found.add(Demands.of(stage.where))
    found = through_columns(found, stage.columns)
    if stage.where is not None:
        found["checked"] = set()
    return found


def call_demands(job: Options, calls: Iterable[ColumnCall]) -> Demands:
    """Return what the aggregates and a session's gap ask of their own columns."""
    found = Demands()
    if gap := gap_column(job):
        found.ask([gap], "numbers", "typed", "counted", "checked", "read")
    for call in calls:
        found.ask(call.columns, "read")
        checked = ["checked"] if condition_of(call.aggregate) is None else []
        if isinstance(call.aggregate, NUMERIC):
            found.ask(call.columns, "numbers", "typed", "counted", *checked)
        found.ask(ordered_by(*call), "ranked", "typed", *checked)
    return found


def result_demands(stage: Options, later: Sequence[Options]) -> Demands:
    """Return what formulas, `having`, `rank` and the later stages ask of a stage's calls and formulas."""
    results = stage_demands(later) if later else Demands()
    results.add(Demands.of(stage.having))
    if stage.having is not None:
        unread = results["checked"] - Demands.of(stage.having)["checked"]
        results["checked"] -= unread  # The later stages see only the results that pass.
    if stage.rank is not None:
        results.ask([stage.rank.by], "ranked", "typed", "checked")
    for name, formula in reversed(formulas_of(stage.aggregates).items()):
        own = Demands.of(formula.expression)
        own.ask(formula.expression.uses.copied, *results.uses_of(name))
        parts = {each: part_name(name, each) for each in formula.calls}
        results.add(own.renamed(lambda each, parts=parts: [parts.get(each, each)]))  # type: ignore[misc]
    return results


def copied_columns(stage: Options, calls: Mapping[str, ColumnCall]) -> dict[str, str]:
    """Return, for each key and each call whose results are values of one column of the rows, that column."""
    copied = {name: name for name in stage.key}
    for name, (aggregate, columns) in calls.items():
        if isinstance(aggregate, (*COPYING, Merge)):
            copied[name] = aggregate.column if isinstance(aggregate, Merge) else columns[0]
    return copied


def _of_results(stage: Options, later: Sequence[Options], calls: Mapping[str, ColumnCall]) -> Demands:
    copied = copied_columns(stage, calls)
    return result_demands(stage, later).renamed(lambda name: [copied[name]] if name in copied else [])


def through_columns(demands: Demands, computed: Mapping[str, Expression]) -> Demands:
    """Turn demands on rows that have these computed columns into demands on the rows that they are computed from."""
    found = demands.renamed(lambda name: () if name in computed else [name])
    for name, expression in computed.items():
        found.add(Demands.of(expression))
        found.ask(expression.uses.copied - expression.root.always_read, *set(demands.uses_of(name)) - {"checked"})
        found.ask(expression.uses.copied & expression.root.always_read, *demands.uses_of(name))
    # A name that a column reads in its own expression is the input's.
    others = {name: each.uses.copied for name, each in computed.items() if name not in (each.columns or ())}
    for names in found.values():
        waiting, seen = names & others.keys(), set(names)
        while waiting:
            copied = others[waiting.pop()] - seen
            seen |= copied
            waiting |= copied & others.keys()
        names |= seen
        names -= others.keys()
    return found
