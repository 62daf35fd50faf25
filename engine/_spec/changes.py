"""Finds how a job differs from the one that saved some state, and which differences an upgrade can accept.

Both are given as their descriptions: see `describe`.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from engine._errors import JobError
from engine._spec.aggregates import Aggregate, BuiltIn, arguments_of, condition_of
from engine._spec.expressions import parse_expression
from engine._spec.formulas import Formula, parse_aggregate
from engine._spec.options import Options, describe, first_defaults
from engine._spec.windows import parse_window

UPGRADABLE = (
    *("watermark", "allowed_lateness", "idle_after", "max_hold", "watermark_interval", "known_partitions"),
    *("confirm_rows", "max_future", "valid_range", "on_invalid", "time_format", "ambiguous"),
    *("columns", "where", "keep", "having", "rank", "aggregates", "steps"),
)
_OF_TIME = ("time_unit", "time_zone")
_VALUES_DIGEST = re.compile(" #values:[0-9a-f]{16}")
_PICKLE_DIGEST = re.compile(" #[0-9a-f]{16}")
"""Formats 1 and 2 hashed the pickle of a pyarrow expression with a long list. Only the printed part can be compared."""


class Change(Enum):
    UPGRADE = auto()
    MEANING = auto()
    """The change gives the time, the key or the partition another meaning, so the saved state no longer applies."""
    FIXED = auto()


def kind_of(description: Mapping[str, str]) -> str:
    """Return whether this describes a "job", a "join" or a "flow"."""
    return "join" if "match" in description else "flow" if "steps" in description else "job"


def value_of(text: str | None) -> Any:
    """Return the value that an option's text spells. Text that is no Python literal is returned as it is."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text or "None")
    return text


def meaning_of(text: Any) -> Any:
    with suppress(JobError):
        return parse_expression(text).meaning
    return text


def _call_meaning(call: Aggregate) -> object:
    arguments = [meaning_of(each) for each in (*arguments_of(call), condition_of(call))]
    return type(call).__name__, arguments, getattr(call, "q", None)


def _aggregate_meaning(text: str) -> object:
    with suppress(JobError):
        aggregate = parse_aggregate(text)
        if isinstance(aggregate, BuiltIn):
            return _call_meaning(aggregate)
        if isinstance(aggregate, Formula):
            return aggregate.expression.meaning, [_call_meaning(call) for call in aggregate.calls.values()]
    return text


def _option_meaning(option: str, value: Any) -> object:
    if option in ("where", "having", "condition"):
        return meaning_of(value)
    if option in ("columns", "aggregates") and isinstance(value, dict):
        return {name: (meaning_of if option == "columns" else _aggregate_meaning)(each) for name, each in value.items()}
    if option == "then" and isinstance(value, list):
        return [{name: _option_meaning(name, each) for name, each in stage.items()} for stage in value]
    return value


def _means_the_same(option: str, now: str, before: str) -> bool:
    if _PICKLE_DIGEST.search(before):
        now, before = _VALUES_DIGEST.sub(" #", now), _PICKLE_DIGEST.sub(" #", before)
    return _option_meaning(option, value_of(now)) == _option_meaning(option, value_of(before))


def with_defaults(now: Mapping[str, str], saved: Mapping[str, str]) -> dict[str, str]:
    """Complete a saved description with the options that have been added since."""
    defaults = describe(first_defaults())
    return {name: defaults.get(name.rpartition(".")[2], "None") for name in now} | dict(saved)


def _keeps_earliest(now: str | None, before: str) -> bool:
    """Return whether the state began under the old default of ambiguous="earliest", and the job sets no other."""
    return (value_of(now), value_of(before)) == (None, "earliest")


def as_it_began(job: Options, saved: Mapping[str, str]) -> Options:
    """Return the job with the defaults under which the state of this description began."""
    now = describe(job)
    keeps_earliest = _keeps_earliest(now["ambiguous"], with_defaults(now, saved)["ambiguous"])
    return job.replace(ambiguous="earliest") if keeps_earliest else job


def changes_between(now: Mapping[str, str], saved: Mapping[str, str]) -> dict[str, Change]:
    """Return the kind of each changed option. The options of a log or a step begin with its name and a dot."""
    before, changes = with_defaults(now, saved), {}
    for name in (name for name, text in before.items() if text != now.get(name)):
        side, dot, option = name.rpartition(".")
        if option == "ambiguous" and _keeps_earliest(now.get(name), before[name]):
            continue
        if name in now and _means_the_same(option, now[name], before[name]):
            continue
        if name not in now:
            changes[name] = Change.FIXED
        elif option in _OF_TIME or (option == "columns" and _redefines_identity(now, before, side + dot)):
            changes[name] = Change.MEANING
        elif option == "allowed_lateness" and value_of(now.get("watermark_per")) is not None:
            changes[name] = Change.FIXED  # Each key has its own watermark, so no one time tells what has expired.
        elif option in UPGRADABLE and not (
            side and "match" in now and _changes_held_columns(option, now[name], before[name])
        ):
            changes[name] = Change.UPGRADE
        else:
            changes[name] = Change.FIXED
    return changes


def _changes_held_columns(option: str, now: str, before: str) -> bool:
    """Return whether the change alters the columns of the rows that a join holds in its state."""
    return option == "keep" or (option == "columns" and list(value_of(now)) != list(value_of(before)))


def _identity_columns(job: Mapping[str, str], prefix: str) -> Iterator[str]:
    for option in ("time", "arrival", "partition", "key", "dedupe"):
        value = value_of(job.get(prefix + option))
        yield from filter(None, value if isinstance(value, list) else [value])
    if "window" in job:
        yield from filter(None, [getattr(parse_window(value_of(job["window"])), "column", None)])


def _redefines_identity(now: Mapping[str, str], before: Mapping[str, str], prefix: str) -> bool:
    new, old = (value_of(each[prefix + "columns"]) for each in (now, before))
    waiting, seen = list(_identity_columns(now, prefix)), set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if meaning_of(new.get(name)) != meaning_of(old.get(name)):
            return True
        # A field depends on its struct, and a looked-up column on the key that its table is named after.
        waiting += [name[:at] for at, letter in enumerate(name) if letter == "."]
        with suppress(JobError):
            waiting += parse_expression(new.get(name)).columns or ()
    return False


def new_aggregates(now: Mapping[str, str], saved: Mapping[str, str]) -> set[str]:
    """Return the aggregates that the saved job lacked, or defined otherwise under the same name."""
    new, old = (value_of(each["aggregates"]) for each in (now, saved))
    return {name for name in new if name not in old or _aggregate_meaning(new[name]) != _aggregate_meaning(old[name])}


def upgrade_note(options: list[str], what: str = "checkpoint") -> str:
    """Return the sentence to add to advice that would change these options."""
    if fixed := [name for name in options if name not in UPGRADABLE]:
        return f"Not even upgrade=True (--upgrade) can change {' or '.join(fixed)} under a {what}, so start afresh."
    return f"To go on from a {what} with that change, add upgrade=True (--upgrade)."


def note_upgrade(error: Exception, what: str = "checkpoint") -> None:
    """Add `upgrade_note` to an error that names options.

    Names that are ordinary words, such as `where`, are ignored.
    """
    message = str(error)
    named = [name for name in describe(Options(time="time", window="tumbling(1s)")) if "_" in name and name in message]
    if "bounded(" in message:
        named.append("watermark")
    if named and "upgrade" not in message:
        first, newline, rest = message.partition("\n")
        groups = [each for each in named if each in UPGRADABLE], [each for each in named if each not in UPGRADABLE]
        notes = [upgrade_note(group, what) for group in groups if group]
        error.args = (f"{first} {' '.join(notes)}{newline}{rest}",)
