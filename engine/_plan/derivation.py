"""The columns that a job computes, and their order: `columns`, `lookup`, and what its aggregates take."""

import re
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
from engine._spec.lookups import lookup_of
from engine._spec.options import Options
from engine._spec.parser import column_node


class ColumnCall(NamedTuple):
    aggregate: Aggregate
    columns: tuple[str, ...]
    """Those that it takes, which are null in the rows that its `where` leaves out."""


def state_name(aggregate: str) -> str:
    """Of the column in which a stage hands an aggregate's state on to `merge`."""
    return f"the state of {aggregate}"


def as_expression(argument: str) -> Expression | None:
    """What an aggregate's argument means if no column has that name. None if it can only be a name."""
    with suppress(JobError):
        expression = parse_expression(argument)
        if argument not in (expression.columns or ()):
            return expression
    return None


def without_spacing(name: str) -> tuple[object, ...]:
    """The same for all spellings of the columns that a call computes."""
    return tuple(meaning_of(part) for part in re.split(r" where | as a value$|, (?![^()]*\))", name))


def holder_of(name: str, columns: Mapping[str, object]) -> str | None:
    """The one of these columns that has this name, or has a field that has."""
    return name if name in columns else lookup_of(name, columns) if "." in name else None


class CallColumns:
    """A job's calls, each on columns. What is not a column already becomes one, once however it is spaced."""

    def __init__(self, job: Options, is_column: Callable[[str], object]) -> None:
        self._is_column = is_column
        self._names: dict[Expression, str] = {}
        self.sources: dict[str, str] = {}
        """For a column that is another with some rows left out, that one."""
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
    """One of `columns`, or else one of `lookup`."""

    name: str
    is_lookup: bool = False


class Derivation:
    """`has` tells the columns of the input. In `columns`, a name means the input's column if there is one."""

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
        """The additions that it takes to have these columns."""
        found, waiting = set(), self._sources(names)
        while waiting:
            if (addition := waiting.pop()) not in found:
                found.add(addition)
                waiting += self._reads[addition]
        return found
