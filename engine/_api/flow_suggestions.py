"""Suggests a column for a misspelt one. A flow's plan cannot, as it has read only the columns that its steps name."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from engine._errors import FloodmarkError, InputError, suggest
from engine._sources.opening import names_of_columns
from engine._spec import flow_steps as steps
from engine._spec.flow_graph import FlowGraph

_MISSING = re.compile(
    r"((?:has no column|The condition reads) '([^']*)'(?:, which neither side has)?\.)"
    r"(?! Did you mean)(?: Choose from .*\.| There are none\.)?"
)


@contextmanager
def suggesting_columns(flow: FlowGraph, sources: Iterable[object]) -> Iterator[None]:
    """Add the closest name, if one is close, to an error about a missing column that suggests none."""
    try:
        yield
    except InputError as error:
        if (found := _MISSING.search(message := str(error))) is not None:
            names = _names_in(flow, sources)
            # A name that is spelt rightly has been dropped by an earlier step.
            if found[2] not in names and (cure := suggest(found[2], sorted(names))).startswith("Did you mean"):
                error.args = (f"{message[: found.end(1)]} {cure}{message[found.end() :]}",)
        raise


def _names_in(flow: FlowGraph, sources: Iterable[object]) -> set[str]:
    """Return the names of the logs' columns, and those that the steps give to new ones."""
    names = set[str]()
    for source in sources:
        with suppress(FloodmarkError):  # The first error is the one to report.
            names.update(names_of_columns(source))
    own = names.copy()
    for step, _ in flow.placed:
        match step:
            case steps.Log():
                own.update(step.job.columns)
            case steps.Columns():
                own.update(step.names)
            case steps.RollingStep():
                own.update(step.spec.columns)
            case steps.Windows():
                own.update(step.stages[-1].aggregates)
            case steps.SequenceStep():
                names.update(f"{prefix}.{name}" for prefix in step.spec.steps for name in own)
            case steps.JoinStep():
                names.update(name + step.suffix for name in own)
    return names | own
