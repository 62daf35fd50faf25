"""Works out the columns that a job names, and what it asks of its source and of its lookups' tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from engine._plan.demands import ANY_COLUMN, later_demands, wanted_by
from engine._plan.derivation import CallColumns, ColumnCall, as_expression, holder_of
from engine._plan.measures import DISTINCT, NUMERIC, ordered_by
from engine._plan.timing import gap_column, time_columns
from engine._sources.contract import HINTS, Needs
from engine._sources.time_order import TimeOrder
from engine._spec.aggregates import condition_of
from engine._spec.expressions import Expression, parse_expression
from engine._spec.lookups import lookup_of
from engine._spec.memo import once_for_each
from engine._spec.options import Options
from engine._spec.places import Place
from engine._spec.relevance import Relevance
from engine._spec.sieve import Sieve
from engine._spec.watermarks import BehindClock, Hindsight, Never
from engine._times.spelling import ColumnType, Spelling


def value_columns(job: Options, calls: Iterable[ColumnCall]) -> list[str]:
    """Return the columns whose values the kernels read."""
    names = [*job.key, job.partition, *job.dedupe, *(name for call in calls for name in call.columns)]
    return list(dict.fromkeys(name for name in names if name is not None))


def named_columns(job: Options, calls: Iterable[ColumnCall], *, with_kept: bool = True) -> list[str]:
    """Return every column that an option names, including computed ones."""
    kept = job.keep if with_kept and job.keep is not True else ()
    names = [*time_columns(job).values(), gap_column(job), *value_columns(job, calls), *kept]
    return list(dict.fromkeys(name for name in names if name is not None))


def spelling_of(job: Options) -> Spelling:
    types = dict.fromkeys(time_columns(job).values(), ColumnType(is_time=True))
    return Spelling(job.time_unit, job.time_format, job.time_zone, job.ambiguous or "invalid", types=types)


def needs_of(job: Options, threads: int = 1) -> Needs:
    return _needs_of(job) if threads == 1 else replace(_needs_of(job), threads=threads)


@once_for_each
def _needs_of(job: Options) -> Needs:
    def is_input(name: str) -> bool:
        return name not in job.columns and not lookup_of(name, job.lookup)

    asked = _ColumnNeeds(job)
    named, computed = asked.all()
    inputs = _only(named, is_input)
    # Within `columns`, a name means the input's column, and a computed one only if the input has none.
    own = {name for name, expression in job.columns.items() if name in (expression.columns or ())}
    needs = _joined([inputs, _only(computed, lambda name: not lookup_of(name, job.lookup))])
    doubtful = [name for name in needs.columns if holder_of(name, job.columns) and name not in own]
    known = {ANY_COLUMN, *needs.columns}
    if wanted := [name for name in wanted_by(job) if name not in known and is_input(name)]:
        needs = replace(needs, columns=(*needs.columns, *wanted))
    fallbacks = dict.fromkeys([*doubtful, *wanted], Needs(()))
    for text, fallback in named.fallbacks.items():
        fallback = _only(fallback, is_input)
        # A column of a lookup's table may have that name.
        fallbacks[text] = replace(fallback, optional=frozenset(() if is_input(text) else fallback.columns))
    expressions = [*job.columns.values(), *([job.where] if job.where else [])]
    reads_any = any(each.columns is None for each in expressions)
    return replace(
        needs,
        everything=job.keep is True or reads_any,
        relevance=asked.relevance(),
        valued=None if reads_any else asked.valued(),
        side_by_side=job.align is not None,
        sieve=_sieve_of(job),
        fallbacks=fallbacks,
        optional=frozenset(fallbacks),
        time_order=None if isinstance(job.watermark, Never | Hindsight) else time_order_of(job),
    )


def time_order_of(job: Options) -> TimeOrder | None:
    """Return the input column that the watermark follows, unless the job puts the rows in order itself."""
    if job.align is not None or job.order == "arrival":
        return None
    name = job.arrival if isinstance(job.watermark, BehindClock) and job.arrival is not None else job.time
    if name not in job.columns:
        return TimeOrder(name, job.time_unit, job.time_format)
    # A time that is computed from one column nearly always rises with it.
    inputs = list(job.columns[name].columns or ())
    return TimeOrder(inputs[0], job.time_unit, job.time_format) if len(inputs) == 1 else None


def needs_of_tables(job: Options) -> dict[str, Needs]:
    """Return, for each lookup, which columns of its table the job uses and how they are to be read."""
    named, computed = _ColumnNeeds(job).all()
    wanted = Needs(tuple(wanted_by(job)))
    asked, tables = _joined([named, computed, wanted, *named.fallbacks.values()]), {}
    for name, lookup in job.lookup.items():
        key, start = lookup.on or name, len(name) + 1
        own = _only(asked, lambda each, name=name: lookup_of(each, job.lookup) == name)  # type: ignore[misc]
        hints: Any = {use: frozenset(each[start:] for each in getattr(own, use)) for use in HINTS}
        optional = frozenset(each[start:] for each in own.columns) - {key}
        needs = Needs((key, *sorted(optional)), ANY_COLUMN in wanted.columns, optional=optional, **hints)
        tables[name] = replace(needs, labels=needs.labels | {key})
    return tables


class _ColumnNeeds:
    """What the job asks of every column, whether that is read, computed or looked up."""

    def __init__(self, job: Options) -> None:
        self._job, self._arguments = job, CallColumns(job, lambda name: True)
        self._later = later_demands(job, self._arguments)
        self._copies = {name: each.uses.copied for name, each in {**job.columns, **self._arguments.computed}.items()}

    def all(self) -> tuple[Needs, Needs]:
        """Return the needs of the rows that the job's options see, and of the rows that `columns` is computed from."""
        job, calls, hidden = self._job, self._arguments.calls.values(), self._arguments.computed
        asked: dict[str, Sequence[str | None]] = {
            "labels": [*job.key, job.partition, *job.dedupe, *job.lookup, *_taken(calls, DISTINCT)],
            "times": list(time_columns(job).values()),
            "numbers": [gap_column(job), *_taken(calls, NUMERIC)],
            "ranked": [name for call in calls for name in ordered_by(call.aggregate, call.columns)],
        }
        for use in ("labels", "numbers", "ranked", "worded"):
            asked[use] = [*asked.get(use, ()), *self._later[use]]
        expressions = [*([job.where] if job.where else []), *hidden.values()]
        names = [*named_columns(job, calls), *job.lookup, *sorted(self._later["required"])]
        direct = self._of(names, expressions, asked, through=hidden)
        fallbacks = {}
        for text in (name for call in calls for name in call.columns):
            text = self._arguments.sources.get(text, text)
            if text not in hidden and text not in job.columns and (expression := as_expression(text)):
                own = {use: expression.uses.copied for use in HINTS if text in getattr(direct, use)}
                fallbacks[text] = self._of([], [expression], own, through=self._copies)
        # What is asked of a computed column that only copies another is asked of that one.
        passed_on = {
            use: [copied for name in getattr(direct, use) if name in job.columns for copied in self._copies[name]]
            for use in ("numbers", "ranked", "paired", "worded")
        }
        copies = (self._copies[name] for name in direct.labels if name in job.columns)
        passed_on["labels"] = [name for copied in copies if len(copied) == 1 for name in copied]
        computed = self._of([], list(job.columns.values()), passed_on, through=job.columns)
        return replace(_only(direct, lambda name: name not in hidden), fallbacks=fallbacks), computed

    def _read_in_every_row(self) -> set[str]:
        job = self._job
        expressions = [*job.columns.values(), *([job.where] if job.where else [])]
        named = named_columns(job, self._arguments.calls.values(), with_kept=False)
        return {*named, *job.lookup, *self._later["read"]}.union(*(each.columns or () for each in expressions))

    def valued(self) -> frozenset[str] | None:
        """See `Needs.valued`."""
        if ANY_COLUMN in self._later["read"]:
            return None
        within = (each.columns or () for each in self._arguments.computed.values())
        return frozenset(self._read_in_every_row().union(*within))

    def relevance(self) -> Relevance | None:
        job, guards = self._job, defaultdict[str, list[Expression]](list)
        where = job.where if job.where is not None and job.where.columns else None
        for call in self._arguments.calls.values():
            if (condition := condition_of(call.aggregate)) is not None:
                for source in filter(None, map(self._arguments.sources.get, call.columns)):
                    guards[source].append(parse_expression(condition))
        conditions = [*filter(None, [where]), *(each for listed in guards.values() for each in listed)]
        if not conditions:
            return None
        tested = {name for each in conditions for name in each.columns or ()}
        stored = {name for name in tested if not holder_of(name, job.columns)}
        for name in tested & job.columns.keys():
            # Within `columns`, a name surely means the input's column only if no other of them has that name.
            stored.update(
                each for each in job.columns[name].columns or () if each == name or not holder_of(each, job.columns)
            )
        stored = {name for name in stored if not lookup_of(name, job.lookup)}
        only_guarded = {name: guards[name] for name in guards.keys() - self._read_in_every_row()}
        return Relevance(where, only_guarded, dict(job.columns), frozenset(stored))

    def _of(
        self,
        names: Sequence[str],
        expressions: Sequence[Expression],
        asked: Mapping[str, Iterable[str | None]],
        through: Mapping[str, object],
    ) -> Needs:
        places: dict[str, Place] = {}
        for expression in expressions:
            places |= {name: place for name, place in (expression.columns or {}).items() if name not in places}
        hints: Any = {}
        for use in HINTS:
            within = (getattr(each.uses, "ranked" if use == "paired" else use, ()) for each in expressions)
            found = set(filter(None, asked.get(use, ()))).union(*within)
            waiting = set(found)
            while waiting:
                name = waiting.pop()
                waiting |= (copied := self._copies[name] - found if name in through else set())
                found |= copied
            hints[use] = frozenset(found)
        return Needs(tuple(dict.fromkeys([*names, *places])), places=places, **hints)


def _taken(calls: Iterable[ColumnCall], kinds: Any) -> list[str]:
    return [call.columns[0] for call in calls if isinstance(call.aggregate, kinds)]


def _only(needs: Needs, wanted: Callable[[str], object]) -> Needs:
    names = set(needs.columns).union(*(getattr(needs, use) for use in HINTS))
    return needs.without(name for name in names if not wanted(name))


def _joined(parts: Sequence[Needs]) -> Needs:
    hints: Any = {use: frozenset().union(*(getattr(each, use) for each in parts)) for use in HINTS}
    places = {name: place for each in reversed(parts) for name, place in each.places.items()}
    return Needs(tuple(dict.fromkeys(name for each in parts for name in each.columns)), places=places, **hints)


def _sieve_of(job: Options) -> Sieve | None:
    if job.where is None or not job.where.columns:
        return None
    stored = (
        name for name in job.where.columns if not holder_of(name, job.columns) and not lookup_of(name, job.lookup)
    )
    return Sieve(job.where, spelling_of(job), tuple(stored))
