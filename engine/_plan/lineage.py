"""Hands the types that were settled where columns entered on to what is computed from them, stage after stage."""

from collections.abc import Iterable, Mapping

from engine._plan.demands import COPYING
from engine._plan.derivation import CallColumns, ColumnCall, Derivation
from engine._spec.aggregates import Mean, Merge
from engine._spec.combinations import BOUNDS
from engine._spec.expressions import Expression
from engine._spec.formulas import Formula, formulas_of, part_name
from engine._spec.operations import inherited_type
from engine._spec.options import Options
from engine._spec.tree import Column
from engine._spec.windows import Window, is_local
from engine._times import TimeReader
from engine._times.spelling import UNTYPED, ColumnType, Spelling


def exported_type(name: str, spelling: Spelling) -> ColumnType:
    """Return a column's type with its rules for times filled in, since the stage that takes it has other rules."""
    type = spelling.type_of(name)
    return type._replace(rules=type.rules or spelling.rules)


def entry_type(name: str, spelling: Spelling, readers: Iterable[TimeReader]) -> ColumnType:
    """Return the type with which a column leaves its log. The reader of a column of times knows what those mean."""
    type, reader = exported_type(name, spelling), next((each for each in readers if each.name == name), None)
    if reader is None or type.meaning is not None or not reader.decided:
        return type
    return type._replace(meaning="instant" if reader.shown_zone else "wall time")


def bound_types(window: Window | None, zone: str | None, spelling: Spelling) -> dict[str, ColumnType]:
    """Return the types of local windows' bounds, which are read in the windows' zone. `zone` is that of the times."""
    if window is None or not is_local(window):
        return {}
    return dict.fromkeys(BOUNDS, ColumnType(rules=spelling.rules._replace(zone=window.tz or zone)))


def computed_type(expression: Expression, spelling: Spelling) -> ColumnType:
    root = expression.root
    type = spelling.type_of(root.name) if isinstance(root, Column) else inherited_type(root.copied, spelling)
    return type._replace(rules=spelling.rules_of(expression.columns or ()), is_json=type.is_json or root.reads_json)


def with_computed_columns(
    job: Options, derivation: Derivation, arguments: CallColumns, inputs: Spelling, has: set[str]
) -> tuple[Spelling, Spelling]:
    """Return the types within `columns`, where the names that the input `has` mean its columns, and those after it."""
    within, results = dict(inputs.types), {}
    for name in (each.name for level in derivation.levels for each in level if not each.is_lookup):
        results[name] = computed_type(job.columns[name], inputs.with_types(within))
        if name not in has:
            within[name] = results[name]
    after = inputs.with_types(within | results)
    sources = arguments.sources
    hidden = {
        name: after.type_of(sources[name]) if name in sources else computed_type(expression, after)
        for name, expression in arguments.computed.items()
    }
    return inputs.with_types(within), inputs.with_types({**after.types, **hidden})


def result_types(job: Options, calls: Mapping[str, ColumnCall], zone: str | None, rows: Spelling) -> Spelling:
    """Return the types of a stage's keys, bounds, calls and aggregates, given those of the rows that it takes."""
    types = {name: rows.type_of(name) for name in job.key} | bound_types(job.window, zone, rows)
    for name, (aggregate, columns) in calls.items():
        if isinstance(aggregate, Merge):
            types[name] = rows.type_of(aggregate.column)
        elif isinstance(aggregate, COPYING):
            types[name] = rows.type_of(columns[0])
        elif isinstance(aggregate, Mean):
            types[name] = rows.type_of(columns[0])._replace(meaning=None)
    for name, formula in formulas_of(job.aggregates).items():
        types[name] = computed_type(formula.expression, formula_spelling(name, formula, rows.with_types(types)))
    return rows.with_types({name: type for name, type in types.items() if type != UNTYPED})


def formula_spelling(name: str, formula: Formula, results: Spelling) -> Spelling:
    """Return the types under the names that the formula's own expression uses."""
    types = {each: results.type_of(each) for each in formula.names}
    prefix = part_name(name, "")
    types |= {each.removeprefix(prefix): type for each, type in results.types.items() if each.startswith(prefix)}
    return results.with_types({each: type for each, type in types.items() if type != UNTYPED})
