"""A shard is the chain of stages for a range of key groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import add
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import int64_array
from engine._errors import StateError
from engine._plan.plan import Plan
from engine._plan.timing import UNSET
from engine._run.counts import EMPTY, NOTHING, Size
from engine._run.stages.contract import NO_LOSSES, Flow, KeyedRows, LateRows, Losses, Stage
from engine._run.stages.having import Having
from engine._run.stages.windows import Windows
from engine._run.steps import CLOCK, WATERMARK, Steps, step_to

Dumps: TypeAlias = Mapping[str, Sequence[pa.RecordBatch]]
"""Stages' state, by section. Each key's rows lie within one batch."""
SomeStage = TypeVar("SomeStage", bound=Stage[Any, Any])


def stages_of(plan: Plan, watermark: int, clock: int) -> list[Stage[Any, Any]]:
    """The job's stages in order, empty, as of a time. This is the one place that lists them."""
    stages: list[Stage[Any, Any]] = [Windows(plan, watermark, clock)]
    if plan.job.having is not None:
        stages.append(Having(plan))
    return stages


@dataclass(slots=True)
class Output:
    """Part of what one shard made of one batch. Only the `last` tells the losses and the size."""

    windows: pa.Table | None
    last: bool
    losses: Losses = NO_LOSSES
    size: Size = EMPTY


class Shard:
    def __init__(self, plan: Plan, watermark: int = UNSET, clock: int = UNSET) -> None:
        self._stages = stages_of(plan, watermark, clock)
        self._stateful = {stage.section: stage for stage in self._stages if stage.section is not None}
        self._latest_steps = step_to(watermark, clock)
        self._flows: Iterator[Flow[pa.Table]] | None = None

    def apply(self, rows: KeyedRows | None, steps: Steps) -> Output:
        """Call it again, with the same arguments, until the output is the `last`."""
        if self._flows is None:
            flows = self._stages[0].process(Flow(rows, steps))
            for stage in self._stages[1:]:
                flows = chain.from_iterable(map(stage.process, flows))
            self._flows = flows
        flow = next(self._flows)
        if not flow.last:
            return Output(flow.rows, False)
        self._flows = None
        if len(steps):
            self._latest_steps = steps
        return Output(flow.rows, True, joined_losses([stage.take_losses() for stage in self._stages]), self.size)

    def apply_whole(self, rows: KeyedRows, steps: Steps) -> Losses:
        """For a caller that has no use for the output."""
        while not (output := self.apply(rows, steps)).last:
            pass
        return output.losses

    @property
    def reached(self) -> tuple[int, int]:
        """The watermark and the clock."""
        return int(self._latest_steps[-1, WATERMARK]), int(self._latest_steps[-1, CLOCK])

    @property
    def size(self) -> Size:
        return reduce(add, [stage.size for stage in self._stages])

    def stage(self, kind: type[SomeStage]) -> SomeStage:
        return next(stage for stage in self._stages if isinstance(stage, kind))

    def dump(self) -> dict[str, list[pa.RecordBatch]]:
        return {section: [stage.dump()] for section, stage in self._stateful.items()}

    def load(self, dumps: Dumps) -> None:
        for section, states in dumps.items():
            for state in states:
                self._stateful[section].load(state)

    def causes_of_size(self, open_windows: int) -> dict[str, int]:
        return {text: size for stage in self._stages for text, size in stage.causes_of_size(open_windows).items()}


def joined_losses(parts: Iterable[Losses]) -> Losses:
    """Of stages or of shards."""
    some = [each for each in parts if each is not NO_LOSSES]
    if len(some) < 2:
        return some[0] if some else NO_LOSSES
    counts, late = sum((each.counts for each in some), NOTHING), [each.late for each in some if each.late is not None]
    if not late:
        return Losses(counts)
    positions, watermarks = map(np.concatenate, zip(*late, strict=True))
    order = np.argsort(positions, kind="stable")
    return Losses(counts, LateRows(positions[order], watermarks[order]))


def keys_of(state: pa.RecordBatch, plan: Plan) -> _core.Batch:
    """The keys of a dump, for `_core.route` and `_core.key_groups`."""
    return _core.Batch(int64_array(np.empty(state.num_rows, np.int64)), state.columns[: len(plan.keys)])


def shared_out(dumps: Dumps, plan: Plan, shards: int) -> list[Dumps]:
    """Each shard's share of the state."""
    if shards == 1:
        return [dumps]
    shares = [defaultdict[str, list[pa.RecordBatch]](list) for _ in range(shards)]
    for section, states in dumps.items():
        for state in states:
            for share, rows in zip(shares, _core.route(keys_of(state, plan), shards), strict=True):
                share[section] += [state.take(int64_array(rows))] if len(rows) else []
    return list(shares)


def joined_dumps(dumps: Iterable[Dumps]) -> Dumps:
    """Of several shards."""
    joined = defaultdict[str, list[pa.RecordBatch]](list)
    for section, states in chain.from_iterable(each.items() for each in dumps):
        joined[section] += states
    return joined


def too_large(size: Size, limit: int, shards: Iterable[Shard], others: Mapping[str, int]) -> StateError:
    """`others` are causes besides the stages."""
    causes = Counter(others)
    for shard in shards:
        causes.update(shard.causes_of_size(size.open_windows))
    return StateError(
        f"The state has grown to {size.state_bytes:,} bytes, past the memory_limit of {limit:,}. "
        f"Most of it is {causes.most_common(1)[0][0]}; or raise the limit."
    )
