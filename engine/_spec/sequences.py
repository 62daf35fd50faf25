"""The options of a flow's `sequence` step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine._errors import JobError
from engine._spec.attributes import set_attributes
from engine._spec.expressions import Expression, ExpressionLike, parse_expression
from engine._spec.grammar import call_text
from engine._spec.option_values import named, optional_span
from engine._spec.quantities import Duration, DurationLike, show
from engine._spec.rolling import key_columns

MOST_STEPS = 63
REACHED, ENDED = "reached", "_ended"


@dataclass(frozen=True, init=False, eq=False)
class EventSequence:
    """Gives a row for each attempt of a key at a series of events."""

    key: tuple[str, ...]
    """The columns that tell keys apart. With none, all rows have one key."""
    steps: Mapping[str, Expression]
    """The condition of each step by its name, in order."""
    within: Duration | None
    """How long after its first row an attempt may go on. By default, it has no deadline."""
    overlap: bool
    """Whether an attempt may start while its key has one open, as it may by default."""
    unless: Expression | None
    """A row that meets this condition ends its key's open attempts. By default, none does."""

    def __init__(
        self,
        *,
        key: str | Sequence[str] | None = None,
        steps: Mapping[str, ExpressionLike],
        within: DurationLike | None = None,
        overlap: bool = True,
        unless: ExpressionLike | None = None,
    ) -> None:
        example = """{'view': "kind == 'view'", 'buy': "kind == 'buy'"}"""
        conditions, key = named(steps, "steps", parse_expression, example), key_columns(key)
        if not 1 <= len(conditions) <= MOST_STEPS:
            raise JobError(f"A sequence has from 1 to {MOST_STEPS} steps, not {len(conditions):,}, as in {example}.")
        if not isinstance(overlap, bool):
            raise JobError(f"overlap must be True or False, not {show(overlap)}.")
        if taken := [name for name in key if name in (REACHED, ENDED)]:
            raise JobError(f"A sequence gives a column named {taken[0]!r}, so its key cannot be. Rename that column.")
        set_attributes(self, key=key, steps=conditions, within=optional_span(within, "within", zero=True))
        set_attributes(self, overlap=overlap, unless=None if unless is None else parse_expression(unless))

    @property
    def conditions(self) -> list[Expression]:
        """The conditions of the steps, and then that of `unless`, if it is set."""
        return [*self.steps.values(), *filter(None, [self.unless])]

    @property
    def durations(self) -> list[Duration]:
        return [] if self.within is None else [self.within]

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that make an equal step, as plain values. A pyarrow expression gives only its description."""
        options = {
            "key": list(self.key),
            "steps": {name: each.description for name, each in self.steps.items()},
            "within": None if self.within is None else str(self.within),
            "overlap": None if self.overlap else False,
            "unless": None if self.unless is None else self.unless.description,
        }
        return {name: value for name, value in options.items() if value is not None}

    @property
    def _identity(self) -> tuple[object, ...]:
        """The values that make two sequences equal. Unlike a mapping's, the order of the steps counts."""
        return self.key, tuple(self.steps.items()), self.within, self.overlap, self.unless

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EventSequence) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __str__(self) -> str:
        return call_text("sequence", **{name: repr(value) for name, value in self.options.items()})
