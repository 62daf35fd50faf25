"""The steps of a flow with their inputs, and the rules by which steps may follow each other."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from engine._errors import JobError
from engine._spec.flow_steps import Dedupe, JoinStep, Log, Step, Union, Windows
from engine._spec.matches import Asof
from engine._spec.windows import Session

MOST_STEPS, MOST_STEPS_WITH_STATE, MOST_LOGS = 100, 32, 32


class Placed(NamedTuple):
    step: Step
    inputs: tuple[int, ...] = ()
    """The positions of the steps whose rows it takes."""


@dataclass(frozen=True)
class FlowGraph:
    """Each step stands after its inputs, and the last gives the result. No two are alike in all but position."""

    placed: tuple[Placed, ...]

    def __len__(self) -> int:
        return len(self.placed)

    def __getitem__(self, at: int) -> Step:
        return self.placed[at].step

    def inputs(self, at: int) -> tuple[int, ...]:
        return self.placed[at].inputs

    @cached_property
    def consumers(self) -> list[list[tuple[int, int]]]:
        """For each step, the position of each step that takes its rows, and the port at which it does."""
        found: list[list[tuple[int, int]]] = [[] for _ in self.placed]
        for at, (_, inputs) in enumerate(self.placed):
            for port, source in enumerate(inputs):
                found[source].append((at, port))
        return found

    @cached_property
    def logs(self) -> dict[int, Log]:
        """The logs by their positions. A log's number is its place among these."""
        return {at: step for at, (step, _) in enumerate(self.placed) if isinstance(step, Log)}

    @cached_property
    def is_judged(self) -> list[bool]:
        """For each step, whether it or an earlier one has judged the rows, so that none is late afterwards."""
        judged: list[bool] = []
        for step, inputs in self.placed:
            judged.append(step.judges_rows or any(judged[each] for each in inputs))
        return judged

    def name(self, at: int) -> str:
        """Return the words by which messages and the drawing refer to a step."""
        if at in self.logs:
            return f"the log {self.logs[at].name!r}"
        return f"step {self.number(at)} ({self[at].kind})"

    def number(self, at: int) -> int:
        return at + 1 - sum(each < at for each in self.logs)

    @cached_property
    def state_names(self) -> dict[int, str]:
        """The name under which each step's state is saved. It stays the same when a step without state is added."""
        seen, names = Counter[str](), {}
        for at, (step, _) in enumerate(self.placed):
            if step.keeps_state:
                seen[step.kind] += 1
                names[at] = f"{step.kind} {seen[step.kind]}"
        return names

    def upstream(self, at: int) -> list[int]:
        """Return the positions of a step and of all that it takes rows from, in order."""
        found = {at}
        for each in range(at, -1, -1):
            if each in found:
                found.update(self.inputs(each))
        return sorted(found)

    def next_with_state(self, at: int) -> Iterator[int]:
        """Yield, for each branch after a step, the first step that keeps state."""
        for consumer, _ in self.consumers[at]:
            yield from [consumer] if self[consumer].keeps_state else self.next_with_state(consumer)

    def judges(self, at: int) -> Iterator[int]:
        """Yield, for each branch after a log or a step, the first step that judges its rows."""
        for consumer, _ in self.consumers[at]:
            yield from [consumer] if self[consumer].judges_rows else self.judges(consumer)

    def last_with_state(self, at: int) -> int:
        """Return this step or the nearest before it that keeps state, or else their log."""
        while self.inputs(at) and not self[at].keeps_state:
            (at,) = self.inputs(at)
        return at

    def up_to(self, at: int) -> Self:
        """Return the flow that ends at one of these steps."""
        moved = {old: new for new, old in enumerate(self.upstream(at))}
        return type(self)(tuple(Placed(self[old], tuple(map(moved.__getitem__, self.inputs(old)))) for old in moved))

    def with_step(self, at: int, step: Step) -> Self:
        return type(self)((*self.placed[:at], Placed(step, self.inputs(at)), *self.placed[at + 1 :]))

    def then(self, step: Step, others: Sequence["FlowGraph"] = ()) -> Self:
        """Return the flow with one more step, which takes this one's rows and then those of the `others`."""
        placed, inputs = list(self.placed), [len(self.placed) - 1]
        for other in others:
            moved: list[int] = []
            for own, sources in other.placed:
                if (item := Placed(own, tuple(moved[each] for each in sources))) not in placed:
                    placed.append(item)
                moved.append(placed.index(item))
            inputs.append(moved[-1])
            _check_size(placed, inputs)
        _check_size(placed := [*placed, Placed(step, tuple(inputs))], inputs)
        flow = type(self)(tuple(placed))
        _check_logs(flow)
        _check_inputs(flow, len(flow) - 1)
        return flow

    def checked_again(self) -> Self:
        """Check every step, as is needed after one has been replaced, and return the flow."""
        for at in range(len(self)):
            _check_inputs(self, at)
        return self

    def check_complete(self) -> None:
        """Refuse what a further step could have made right."""
        for at, (step, _) in enumerate(self.placed):
            if isinstance(step, Dedupe) and step.within is None and not any(True for _ in self.next_with_state(at)):
                raise _needs_within(self, at)

    def drawing(self) -> str:
        """Return a line for each log and each step. A step names its inputs unless they are the line above."""
        lines = []
        for at, (step, inputs) in enumerate(self.placed):
            if isinstance(step, Log):
                lines.append(f"{step.name}: {step}")
                continue
            names = (self.logs[each].name if each in self.logs else str(self.number(each)) for each in inputs)
            lines.append(f"{self.number(at):3}. {step}{'' if inputs == (at - 1,) else ' <- ' + ', '.join(names)}")
        return "\n".join(lines)


def _check_size(placed: Sequence[Placed], inputs: Sequence[int]) -> None:
    logs = sum(isinstance(step, Log) for step, _ in placed)
    counts = {
        "logs": (logs, MOST_LOGS),
        "steps": (len(placed) - logs, MOST_STEPS),
        "steps that keep state": (sum(step.keeps_state for step, _ in placed), MOST_STEPS_WITH_STATE),
        "inputs to one union": (len(inputs), MOST_LOGS),
    }
    if what := next((what for what, (count, most) in counts.items() if count > most), None):
        raise JobError(f"A flow can have {counts[what][1]} {what}, and this one would have more. Split it into two.")


def _check_logs(flow: FlowGraph) -> None:
    # Some file systems ignore letter case in the names of the output's folders.
    name, count = Counter(log.name.lower() for log in flow.logs.values()).most_common(1)[0]
    if count > 1:
        raise JobError(
            f"Two different logs are called {name!r}. Give each its own name, as in Flow(name='orders', ...)."
        )


def _check_inputs(flow: FlowGraph, at: int) -> None:
    """Check that a step which keeps state can take its rows. A union passes on those of its own inputs."""
    step = flow[at]
    if not step.keeps_state:
        return
    sources = set(map(flow.last_with_state, flow.inputs(at)))
    for before in range(at - 1, -1, -1):
        if before in sources and isinstance(flow[before], Union):
            sources.update(map(flow.last_with_state, flow.inputs(before)))
        elif before in sources:
            _check_feeding(flow, before, step)
    is_by_key = any(flow.logs[each].watermark_per for each in flow.upstream(at) if each in flow.logs)
    if is_by_key and (flow.is_judged[flow.inputs(at)[0]] or not isinstance(step, Windows | Dedupe)):
        raise JobError(f"watermark_per='key' cannot be used with {step.kind}, which needs one watermark for all keys.")


def _check_feeding(flow: FlowGraph, before: int, step: Step) -> None:
    earlier = flow[before]
    if isinstance(earlier, Windows) and (emit := earlier.stages[-1].emit) != "final" and not isinstance(step, Union):
        raise JobError(f"{step.kind} takes each window once, so {flow.name(before)} needs emit='final', not {emit!r}.")
    match = earlier.match if isinstance(earlier, JoinStep) else None
    if isinstance(match, Asof) and match.looks_forward and match.within is None:
        raise JobError(
            f"In {flow.name(before)}, a row may wait for its match for ever, so {step.kind} could never go on. "
            "Give asof a limit, as in asof(direction=forward, within=1h)."
        )
    has_length = isinstance(step, Windows) and not isinstance(step.stage.window, Session)
    if isinstance(earlier, Dedupe) and earlier.within is None and not has_length:
        raise _needs_within(flow, before)


def _needs_within(flow: FlowGraph, at: int) -> JobError:
    return JobError(
        f"In {flow.name(at)}: no window of a fixed length follows to tell how long it remembers a row. "
        "Set within, such as '1h'."
    )
