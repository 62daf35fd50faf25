"""A shard holds one operator for each node of a segment, for a range of key groups."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain
from operator import add
from typing import Any, TypeVar

from engine._errors import StateError
from engine._exec.budget import headroom
from engine._graph.contract import Context, Disk, KeyedRows, Losses, Message, Operator
from engine._graph.node import Node
from engine._graph.segment import Segment
from engine._graph.tables import TableRows
from engine._plan.timing import END
from engine._run.counts import EMPTY, Size, past_limit
from engine._run.steps import NO_STEPS, START, Moment, Steps, moment_after, step_to

SomeOperator = TypeVar("SomeOperator", bound=Operator[Any, Any])


@dataclass(slots=True)
class Output:
    """Part of what one shard made of one batch. Only the `last` tells the losses and the size."""

    rows: Any
    last: bool
    steps: Steps = field(default_factory=lambda: NO_STEPS)
    losses: Sequence[Losses] = ()
    size: Size = EMPTY
    outlet: int = 0


class Shard:
    def __init__(
        self, segment: Segment, reached: Sequence[Moment] = (START,), disk: Disk | None = None, limit: int | None = None
    ) -> None:
        """Start empty operators at the times that the segment's inputs have `reached`.

        With a `limit`, the size is checked at every output. The executor checks it exactly between batches. The state
        of a segment that has no key cannot be split, so with a `disk` its operators make room whenever it is too large.
        """
        self._limit = limit
        self._room = END if disk is None or segment.is_keyed else disk.room
        self.segment, self.operators = segment, dict[Node, Operator[Any, Any]]()
        for node in reversed(segment.nodes):
            consumer = self.operators[segment.consumers[node][0]] if node in segment.consumers else None
            context = Context([reached[port] for port in segment.ports_of(node)], consumer, disk, limit is not None)
            self.operators[node] = node.operator(context)
        self._paths = [[partial(self.operators[node].process, at) for node, at in path] for path in segment.paths]
        self._stateful = [self.operators[node] for node in segment.stateful]
        self.latest_steps = [step_to(*each) for each in reached]
        """For each input, the last steps that it has brought."""
        self._messages: Iterator[Message[Any]] | None = None

    def apply(self, port: int, rows: Any, steps: Steps) -> Output:
        """Return the next output. Call it again, with the same arguments, until the output is the `last`."""
        if self._messages is None:
            messages = iter([Message(rows, steps)])
            for process in self._paths[port]:
                messages = chain.from_iterable(map(process, messages))
            self._messages = messages
        message = next(self._messages)
        if self._limit is not None and (size := self.size).state_bytes > self._limit + headroom():
            raise too_large(size.state_bytes, self._limit, self.causes_of_size(size))
        if not message.last:
            return Output(message.rows, False, message.steps, outlet=message.outlet)
        self._messages = None
        if len(steps):
            self.latest_steps[port] = steps
        losses = [each for operator in self._stateful for each in operator.take_losses()]
        return Output(message.rows, True, message.steps, losses, self._size_within_room(), message.outlet)

    def _size_within_room(self) -> Size:
        if (size := self.size).state_bytes <= self._room:
            return size
        for operator in self._stateful:
            operator.make_room()
        return self.size

    def outputs(self, port: int, rows: Any, steps: Steps) -> Iterator[Output]:
        while not (output := self.apply(port, rows, steps)).last:
            yield output
        yield output

    def apply_whole(self, rows: KeyedRows, steps: Steps) -> Sequence[Losses]:
        """Take rows of the first input for a caller that has no use for the output."""
        return deque(self.outputs(0, rows, steps), maxlen=1)[0].losses

    def flush(self) -> Iterator[Output]:
        """Yield the rows that the last operator has held back to make larger batches."""
        return (Output(each.rows, False, each.steps) for each in self.operators[self.segment.nodes[-1]].flush())

    @property
    def reached(self) -> list[Moment]:
        return [moment_after(steps, START) for steps in self.latest_steps]

    @property
    def size(self) -> Size:
        return reduce(add, [operator.size for operator in self._stateful]) if self._stateful else EMPTY

    def operator(self, kind: type[SomeOperator]) -> SomeOperator:
        return next(each for each in self._stateful if isinstance(each, kind))

    def causes_of_size(self, whole: Size) -> Counter[str]:
        """Return the bytes of each cause of the shard's size. `whole` is the size of all the segment's shards."""
        causes = Counter[str]()
        for node, operator in zip(self.segment.stateful, self._stateful, strict=True):
            causes.update({node.cause_of_size(whole): operator.size.state_bytes} | operator.large_parts(whole))
        return causes

    def dump(self) -> Iterator[TableRows]:
        return (each for operator in self._stateful for each in operator.dump() if each[1].num_rows)

    def load(self, state: Iterable[TableRows]) -> None:
        for table, rows in state:
            self.operators[self.segment.owners[table]].load(table, rows)
            if self._room != END:
                self._size_within_room()

    def make_room(self, limit: int) -> None:
        """Let each operator move state to disk. Raise if those that cannot are past the limit."""
        fixed = sum((operator.size for operator in self._stateful if not operator.make_room()), EMPTY)
        if fixed.state_bytes > limit:
            raise past_limit(fixed.state_bytes, limit, _ONE_KEY, spills=True)


_ONE_KEY = "the rows of one key. Use a finer key, watermarks that move, or fewer columns in keep"


def too_large(state_bytes: int, limit: int, causes: Counter[str], *, spills: bool = False) -> StateError:
    return past_limit(state_bytes, limit, causes.most_common(1)[0][0], spills=spills)


def taking_rows(outputs: Sequence[Output]) -> list[Output]:
    """Copy the outputs and take their rows away, since the driver offers a shard's last output again and again."""
    copies = [replace(output) for output in outputs]
    for output in outputs:
        output.rows = None
    return copies
