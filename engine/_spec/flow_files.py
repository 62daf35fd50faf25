"""Reads a flow from a job file."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from engine._errors import JobError, suggest
from engine._spec.flow_graph import MOST_STEPS
from engine._spec.flow_steps import LOG_OPTION_NAMES, STEPS_BY_KIND
from engine._spec.flows import FlowSteps
from engine._spec.options import read_toml
from engine._spec.quantities import show

AnyFlow = TypeVar("AnyFlow", bound=FlowSteps)
FLOW_FILE_NAMES = ("logs", "steps", *LOG_OPTION_NAMES)
_KINDS = [kind for kind in STEPS_BY_KIND if kind != "log"]
_ONLY_KEYWORDS = ("sort", "rolling", "sequence")


def is_flow(options: Mapping[str, Any]) -> bool:
    """Whether the contents of a job file are a flow."""
    return "logs" in options or "steps" in options


def read_flow(kind: type[AnyFlow], path: str | os.PathLike[str]) -> AnyFlow:
    options = read_toml(path, FLOW_FILE_NAMES, "flow")
    try:
        return flow_of(kind, options)
    except JobError as error:
        raise JobError(f"In {os.fspath(path)}: {error}") from None


def flow_of(kind: type[AnyFlow], options: Mapping[str, Any]) -> AnyFlow:
    """Build a flow from the contents of a job file. An option at the top is that of every log that lacks its own."""
    logs, steps = options.get("logs", {"log": {}}), options.get("steps", [])
    if not isinstance(logs, dict) or not logs or not all(isinstance(each, dict) for each in logs.values()):
        raise JobError("logs has a table for each log, such as [logs.orders], with its time and its watermark.")
    if not isinstance(steps, list) or not all(isinstance(each, dict) for each in steps):
        raise JobError("Each step is a table under a line [[steps]].")
    if len(steps) > MOST_STEPS:
        raise JobError(f"A flow can have {MOST_STEPS} steps, and this one has {len(steps):,}. Split it into two.")
    shared = {name: value for name, value in options.items() if name in LOG_OPTION_NAMES}
    named = {name: _log(kind, name, shared | own) for name, own in logs.items()}
    flow, unused = next(iter(named.values())), dict.fromkeys(f"the log {name!r}" for name in logs)
    latest, labels = next(iter(unused)), {name: f"the log {name!r}" for name in logs}

    def take(name: object) -> AnyFlow:
        if not isinstance(name, str) or name not in named:
            raise JobError(f"No log or earlier step is called {show(name)}. {suggest(str(name), named)}")
        unused.pop(labels[name], None)
        return named[name]

    for number, given in enumerate(steps, 1):
        arguments = dict(given)
        try:
            if "from" not in arguments:
                unused.pop(latest, None)
            name, before = arguments.pop("name", None), take(arguments.pop("from")) if "from" in arguments else flow
            flow = _with_step(before, arguments, take)
            if name is not None and (not isinstance(name, str) or name in named):
                raise JobError(f"It cannot be called {show(name)}. Give it a name that no log or other step has.")
        except JobError as error:
            raise JobError(f"In step {number}: {error}") from None
        unused[latest := f"step {number}"] = None
        if name is not None:
            named[name], labels[name] = flow, latest
    if dropped := [each for each in unused if each != latest]:
        raise JobError(f"No later step takes the rows of {dropped[0]}. Name it in from, join or union, or remove it.")
    return flow


def _log(kind: type[AnyFlow], name: str, options: Mapping[str, Any]) -> AnyFlow:
    if "name" in options:
        raise JobError(f"The log {name!r} has its name from its table. Remove the option name.")
    try:
        return kind(name=name, **options)
    except JobError as error:
        raise JobError(f"In the log {name!r}: {error}") from None


def _with_step(flow: AnyFlow, arguments: dict[str, Any], take: Any) -> AnyFlow:
    """A step's table has the step's kind, whose value is its first argument, or `true` if it has none."""
    # `columns` is also an argument of rolling.
    kind = "rolling" if "rolling" in arguments else next((name for name in arguments if name in _KINDS), None)
    if kind is None:
        cure = suggest(next(iter(arguments), ""), _KINDS)
        raise JobError(f'A step needs its kind, as in where = "amount > 0". {cure}')
    value, method = arguments.pop(kind), getattr(flow, kind)
    listed = value if isinstance(value, list) else [value]
    first = {"join": lambda: [take(value)], "union": lambda: list(map(take, listed)), "select": lambda: listed}
    if kind in _ONLY_KEYWORDS and value is not True:
        raise JobError(f"Write {kind} = true, with its arguments on the lines below.")
    positional = [] if kind in _ONLY_KEYWORDS else first.get(kind, lambda: [value])()
    keywords = [name for name, each in inspect.signature(method).parameters.items() if each.kind is each.KEYWORD_ONLY]
    if (unknown := next((name for name in arguments if name not in keywords), None)) is not None:
        raise JobError(
            f"{kind} has no argument called {show(unknown)}. {suggest(unknown, [*keywords, 'from', 'name'])}"
        )
    try:
        inspect.signature(method).bind(*positional, **arguments)
    except TypeError as error:
        raise JobError(f"{kind} is {error}.") from None
    return method(*positional, **arguments)  # type: ignore[no-any-return]
