"""Parses the text of an aggregate, which is one call or a formula over calls and earlier aggregates."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from engine._errors import JobError, suggest
from engine._spec.aggregates import (
    KINDS,
    Aggregate,
    BuiltIn,
    Collect,
    First,
    Increase,
    Last,
    MaxBy,
    Merge,
    MinBy,
    TopK,
    arguments_of,
)
from engine._spec.expressions import Expression
from engine._spec.functions import FUNCTIONS
from engine._spec.grammar import LONGEST_TEXT, column_name, parse_call, tokens
from engine._spec.parser import parse_tree
from engine._spec.places import Place
from engine._spec.quantities import show

T = TypeVar("T")

_ELSEWHERE = {
    name: advice
    for names, advice in {
        "avg average": "the average is called mean, as in mean(amount)",
        "approx_median": "use median(amount), or approx_percentile(amount, 50%)",
        "percentile quantile_cont": "use quantile or approx_percentile, with a share: quantile(amount, 99%)",
        "count_if countif sum_if sumif": "give the condition as where, as in count(where=status >= 500)",
        "n_unique nunique distinct": "use count_distinct, as in count_distinct(user)",
        "arg_min arg_max argmin argmax": "use min_by or max_by, as in max_by(user, amount)",
        "topk approx_top_k": "top_k gives the highest values; for the most frequent, make them a key and use rank",
    }.items()
    for name in names.split()
}
"""Advice for other tools' names of aggregates, where the nearest spelling here would give a different answer."""
_OPENS = re.compile(r"\s*\(")
_NOT_CALLS = {"col", "and", "or", "not", "in", "is", "if", "else", *FUNCTIONS}


class Formula(Aggregate):
    """An expression over calls of aggregates. Its tree reads each call's result as a column, named as in `calls`."""

    column = None

    def __init__(self, text: str) -> None:
        self.expression, self.calls = parse_formula(text, KINDS)

    @property
    def names(self) -> dict[str, Place]:
        """The keys, bounds and earlier aggregates that the formula reads."""
        return {name: place for name, place in (self.expression.columns or {}).items() if name not in self.calls}

    def __str__(self) -> str:
        return str(self.expression)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (str(self),)


def parse_formula(text: str, makers: Mapping[str, Callable[..., T]]) -> tuple[Expression, Mapping[str, T]]:
    """Return the expression, and what `makers` make of each call in it, by the column that stands for that call."""
    names = {place: f"_call_{number}_" for number, place in enumerate(_calls_in(text, makers))}
    calls = {name: _call(place, makers) for place, name in names.items()}
    return Expression(text, parse_tree(text, names)), calls


def _calls_in(text: str, kinds: Collection[str]) -> Iterator[Place]:
    start, depth = None, 0
    for token in tokens(text):
        word = token[0]
        if word[0].isalpha() and word not in _NOT_CALLS and _OPENS.match(text, token.end()):
            _check_name(Place(text, *token.span()), kinds, inside=start is not None)
            start = token.start() if start is None else start
        elif start is not None and word in "()":
            depth += 1 if word == "(" else -1
            if not depth:
                yield Place(text, start, token.end())
                start = None
    if start is not None:
        yield Place(text, start, len(text))


def _check_name(place: Place, kinds: Collection[str], *, inside: bool) -> None:
    name, wrong = place.part.lower(), f"Cannot read the aggregate {show(place.text)}"
    if name in kinds and inside:
        cure = (
            "one aggregate cannot take another. Use then or a later step for the outer one; quote a column's odd name."
        )
    elif name in kinds:
        return
    elif name in _ELSEWHERE:
        cure = f"{_ELSEWHERE[name]}."
    elif inside:
        cure = (
            f"there is no function called {show(place.part)}. {suggest(name, FUNCTIONS)} "
            'Put a name that holds brackets in quotes, as in sum("price (net)").'
        )
    else:
        cure = f"there is no aggregate called {show(place.part)}. {suggest(name, [*kinds, *FUNCTIONS])}"
    raise JobError(f"{wrong}: {cure}{place.pointer()}")


def _call(place: Place, makers: Mapping[str, Callable[..., T]]) -> T:
    try:
        return parse_call(place.part, "aggregate", makers, "sum(amount)")
    except JobError as error:
        if "\n" in str(error) or place.part == place.text:
            raise
        raise JobError(f"{error}{place.pointer()}") from None


def _from_text(text: str) -> Aggregate:
    if len(text) > LONGEST_TEXT or text.lower() in KINDS or not text:
        return parse_call(text, "aggregate", KINDS, "sum(amount)")
    whole = Place(text, 0, len(text))
    return _call(whole, KINDS) if list(_calls_in(text, KINDS)) == [whole] else Formula(text)


def parse_aggregate(value: object) -> Aggregate:
    if isinstance(value, str):
        return _from_text(value.strip())
    if not isinstance(value, Aggregate):
        raise JobError(f"{show(value)} is not an aggregate. Give text such as 'sum(amount)', or an Aggregate instance.")
    kind = type(value)
    own = [getattr(kind, method) is not getattr(Aggregate, method) for method in ("lift", "combine", "lower")]
    built_in = isinstance(value, BuiltIn | Formula)
    if any(own) if built_in else not all(own):
        raise JobError(f"{kind.__name__} must subclass Aggregate itself, and override lift, combine and lower.")
    if not built_in:
        given = getattr(value, "column", None)
        for column in (arguments_of(value) if isinstance(given, list | tuple) else None) or [given]:
            column_name(column, f"{kind.__name__}.column")
    return value


def is_custom(aggregate: Aggregate) -> bool:
    return not isinstance(aggregate, BuiltIn | Formula)


def formulas_of(aggregates: Mapping[str, Aggregate]) -> dict[str, Formula]:
    return {name: each for name, each in aggregates.items() if isinstance(each, Formula)}


def calls_of(aggregates: Mapping[str, Aggregate]) -> dict[str, Aggregate]:
    """Return every call by the name of its column. A call within a formula gets a name that no user can give."""
    calls: dict[str, Aggregate] = {}
    for name, each in aggregates.items():
        if isinstance(each, Formula):
            calls |= {part_name(name, stand_in): call for stand_in, call in each.calls.items()}
        else:
            calls[name] = each
    return calls


def part_name(formula: str, stand_in: str) -> str:
    return f"{formula}\0{stand_in}"


def owner_of(call_name: str) -> str:
    """Return the name of the aggregate that a call is, or is part of."""
    return call_name.partition("\0")[0]


def follow_arrival(aggregates: Mapping[str, Aggregate]) -> bool:
    """Return whether any aggregate depends on the order of rows that have the same time. A `merge` may do so."""
    kinds = (First, Last, Collect, Increase, MinBy, MaxBy, TopK, Merge)
    return any(isinstance(each, kinds) for each in calls_of(aggregates).values())
