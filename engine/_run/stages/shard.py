"""A shard is the chain of stages for a range of key groups."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import int64_array
from engine._errors import StateError
from engine._plan.plan import Plan
from engine._plan.timing import UNSET
from engine._run.counts import EMPTY, Size, past_limit
from engine._run.stages.contract import NO_LOSSES, Chain, Dumps, Flow, KeyedRows, Losses, Stage, joined_losses
from engine._run.stages.dedupe import Dedupe
from engine._run.stages.results import Contenders, Narrowing, finishing
from engine._run.stages.windows import Windows
from engine._run.steps import CLOCK, WATERMARK, Steps, step_to

SomeStage = TypeVar("SomeStage", bound=Stage[Any, Any])


def has_tail(plan: Plan) -> bool:
    """Whether a stage must see the results of every shard: see `Tail`."""
    return plan.job.fill is not None or plan.job.rank is not None or plan.next is not None


def stages_of(plan: Plan, watermark: int, clock: int) -> list[Stage[Any, Any]]:
    """The job's stages that each key goes through apart, in order, empty, as of a time. `Tail` lists the rest."""
    job, windows = plan.job, Windows(plan, watermark, clock)
    stages: list[Stage[Any, Any]] = [Dedupe(plan, watermark, windows), windows] if job.dedupe else [windows]
    if job.fill is None:
        stages += finishing(plan)
        stages += [] if job.rank is None else [Contenders(plan, job.rank)]
    return stages + [Narrowing(plan)] * (plan.narrows and not has_tail(plan))


@dataclass(slots=True)
class Output:
    """Part of what one shard made of one batch. Only the `last` tells the losses and the size."""

    windows: pa.Table | None
    last: bool
    losses: Losses = NO_LOSSES
    size: Size = EMPTY


class Shard(Chain):
    def __init__(self, plan: Plan, watermark: int = UNSET, clock: int = UNSET) -> None:
        super().__init__(stages_of(plan, watermark, clock))
        self._latest_steps = step_to(watermark, clock)
        self._flows: Iterator[Flow[pa.Table]] | None = None

    def apply(self, rows: KeyedRows | None, steps: Steps) -> Output:
        """Call it again, with the same arguments, until the output is the `last`."""
        if self._flows is None:
            self._flows = self.flows(Flow(rows, steps))
        flow = next(self._flows)
        if not flow.last:
            return Output(flow.rows, False)
        self._flows = None
        if len(steps):
            self._latest_steps = steps
        return Output(flow.rows, True, joined_losses([stage.take_losses() for stage in self.stages]), self.size)

    def outputs(self, rows: KeyedRows | None, steps: Steps) -> Iterator[Output]:
        while not (output := self.apply(rows, steps)).last:
            yield output
        yield output

    def apply_whole(self, rows: KeyedRows, steps: Steps) -> Losses:
        """For a caller that has no use for the output."""
        return deque(self.outputs(rows, steps), maxlen=1)[0].losses

    @property
    def reached(self) -> tuple[int, int]:
        """The watermark and the clock."""
        return int(self._latest_steps[-1, WATERMARK]), int(self._latest_steps[-1, CLOCK])

    def stage(self, kind: type[SomeStage]) -> SomeStage:
        return next(stage for stage in self.stages if isinstance(stage, kind))


def keys_of(state: pa.RecordBatch, plan: Plan) -> _core.Batch:
    """The keys of a dump, for `_core.route` and `_core.key_groups`."""
    return _core.Batch(int64_array(np.empty(state.num_rows, np.int64)), state.columns[: len(plan.keys)])


def shared_out(dumps: Dumps, plan: Plan, shards: int) -> list[Dumps]:
    """Each shard's share of the state."""
    if shards == 1:
        return [{section: dumps.get(section, ()) for section in Shard(plan).parts()}]
    shares = [defaultdict[str, list[pa.RecordBatch]](list) for _ in range(shards)]
    for section in Shard(plan).parts():
        for state in dumps.get(section, ()):
            for share, rows in zip(shares, _core.route(keys_of(state, plan), shards), strict=True):
                share[section] += [state.take(int64_array(rows))] if len(rows) else []
    return list(shares)


def joined_dumps(dumps: Iterable[Dumps]) -> Dumps:
    """Of several shards."""
    joined = defaultdict[str, list[pa.RecordBatch]](list)
    for section, states in chain.from_iterable(each.items() for each in dumps):
        joined[section] += states
    return joined


def too_large(
    size: Size, limit: int, chains: Iterable[Chain], others: Mapping[str, int], *, spills: bool = False
) -> StateError:
    """`others` are causes besides the stages."""
    causes = Counter(others)
    for each in chains:
        causes.update(each.causes_of_size(size.open_windows))
    return past_limit(size.state_bytes, limit, causes.most_common(1)[0][0], spills=spills)
