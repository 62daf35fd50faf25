"""Finds the columns that a job computes, and their order: `columns`, `lookup`, and the arguments of aggregates."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from engine._errors import JobError
from engine._spec.aggregates import Aggregate, Merge, arguments_of, condition_of
from engine._spec.changes import meaning_of
from engine._spec.combinations import cycle_error
from engine._spec.expressions import Expression, parse_expression
from engine._spec.formulas import calls_of
from engine._spec.grammar import tokens
from engine._spec.lookups import lookup_of
from engine._spec.options import Options
from engine._spec.parser import column_node


class ColumnCall(NamedTuple):
    aggregate: Aggregate
    columns: tuple[str, ...]
    """The columns that the call takes. They are null in the rows that its `where` leaves out."""


def state_name(aggregate: str) -> str:
    """Return the name of the column in which a stage hands an aggregate's state on to `merge`."""
    return f"the state of {aggregate}"


def as_expression(argument: str) -> Expression | None:
    """Return what an aggregate's argument means if no column has that name, or None if it can only be a name."""
    with suppress(JobError):
        expression = parse_expression(argument)
        if argument not in (expression.columns or ()):
            return expression
    return None


def without_spacing(name: str) -> tuple[object, ...]:
    """Return a value that is the same for all spellings of a saved name, such as `x * 2 where y > 0, z as a value`."""
    parts, start, depth = [], 0, 0
    for token in tokens(name := name.removesuffix(" as a value")):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if not depth and token[0] in (",", "where") and token.start() > start:
            parts.append(name[start : token.start()].removesuffix(" as a value"))
            start = token.end() + 1
    return tuple(meaning_of(part) for part in (*parts, name[start:]))


def holder_of(name: str, columns: Mapping[str, object]) -> str | None:
    """Return the one of these columns that has this name, or that has a field of this name."""
    return name if name in columns else lookup_of(name, columns) if "." in name else None


class CallColumns:
    """Gives each call of a job its columns. An expression becomes a computed column, once for all its spellings."""

    def __init__(self, job: Options, is_column: Callable[[str], object]) -> None:
        self._is_column = is_column
        self._names: dict[Expression, str] = {}
        self.sources: dict[str, str] = {}
        """For each computed column that is another column under a call's `where`, the name of that other column."""
        self.calls = {name: ColumnCall(call, self._columns_of(call)) for name, call in calls_of(job.aggregates).items()}
        self.computed = {name: expression for expression, name in self._names.items()}

    def _columns_of(self, call: Aggregate) -> tuple[str, ...]:
        where = condition_of(call)
        names = (state_name(call.column),) if isinstance(call, Merge) else arguments_of(call)
        if not names and where is not None:
            return (self._name_of(parse_expression("True").where(parse_expression(where))),)
        return tuple(self._column(name, where) for name in names)

    def _column(self, argument: str, where: str | None) -> str:
        expression = None if self._is_column(argument) else as_expression(argument)
        if where is None:
            return argument if expression is None else self._name_of(expression, argument)
        name = self._name_of((expression or Expression.of(column_node(argument))).where(parse_expression(where)))
        if expression is None:
            self.sources[name] = argument
        return name

    def _name_of(self, expression: Expression, name: str | None = None) -> str:
        return self._names.setdefault(expression, name or str(expression))


class Addition(NamedTuple):
    """One entry of `columns` or of `lookup`."""

    name: str
    is_lookup: bool = False


class Derivation:
    """Orders the additions. Within `columns`, a name means the input's column if the input `has` one."""

    def __init__(self, job: Options, has: Callable[[str], object]) -> None:
        self._job = job
        self._reads = {Addition(name, True): self._sources([name], Addition(name, True)) for name in job.lookup}
        for name, expression in job.columns.items():
            names = [each for each in expression.columns or () if lookup_of(each, job.lookup) or not has(each)]
            self._reads[Addition(name)] = self._sources(names, Addition(name))
        self.levels: list[list[Addition]] = []
        """The additions of a level need only those of earlier ones."""
        sorter = TopologicalSorter(self._reads)
        try:
            sorter.prepare()
        except CycleError as error:
            raise cycle_error([addition.name for addition in error.args[1]]) from None
        while sorter.is_active():
            self.levels.append(list(sorter.get_ready()))
            sorter.done(*self.levels[-1])

    def _sources(self, names: Iterable[str], reader: Addition | None = None) -> list[Addition]:
        additions = []
        for name in names:
            if name not in self._job.columns and (table := lookup_of(name, self._job.lookup)):
                additions.append(Addition(table, True))
            elif (column := holder_of(name, self._job.columns)) and Addition(column) != reader:
                additions.append(Addition(column))
        return additions

    def needed_for(self, names: Iterable[str]) -> set[Addition]:
        """Return the additions that must be computed to have these columns."""
        found, waiting = set(), self._sources(names)
        while waiting:
            if (addition := waiting.pop()) not in found:
                found.add(addition)
                waiting += self._reads[addition]
        return found
