"""The one loop that takes batches through a `Program`, on any number of threads, and gives the results in order."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from engine._errors import InputError
from engine._run.program import Applied, Collected, Item, Part, Phase, Program, Work, collected
from engine._run.schedule import InFlight, Schedule

_ROWS_WORTH_A_THREAD = 1 << 12
ROWS_WORTH_THREADS = 2 * _ROWS_WORTH_A_THREAD


def drive(
    program: Program[Item, Work, Applied, Collected],
    parts: Iterator[Part[Item]],
    threads: int,
    may_read_ahead: Callable[[], bool],
    pause: Callable[[Work], bool] | None = None,
) -> Generator[tuple[Work, Collected, Phase], None, None]:
    """Take all the items through the program. `pause` is asked after each scan, and closing stops the threads."""
    while threads == 1 or not may_read_ahead():
        part = next(parts, None)
        if part is None:
            return
        for item in part:
            yield from drive_one(program, item, threads, pause)
    yield from Schedule(program, parts, threads, pause).run()


def drive_one(
    program: Program[Item, Work, Applied, Collected],
    item: Item,
    threads: int,
    pause: Callable[[Work], bool] | None = None,
) -> Generator[tuple[Work, Collected, Phase], None, None]:
    """Take one item through the program now. Threads help with its branches if there is enough to do."""
    if program.wants_rebalance():
        program.rebalance()
    work, branches = program.scan(item), program.branches
    end = Phase.PAUSED if pause is not None and pause(work) else Phase.DONE
    if threads > 1 and (helpful := min(threads, branches, program.rows_in(work) // _ROWS_WORTH_A_THREAD)) > 1:
        yield from Schedule(program, iter(()), helpful, None).run(InFlight(work, end, 0, branches))
    else:
        yield from drive_scanned(program, work, end)


def drive_scanned(
    program: Program[Item, Work, Applied, Collected], work: Work, end: Phase = Phase.DONE
) -> Iterator[tuple[Work, Collected, Phase]]:
    """Take work through every branch on this thread."""
    latest = [program.apply(work, branch) for branch in range(program.branches)]
    while unfinished := [branch for branch, each in enumerate(latest) if not each.last]:
        yield from collected(program, work, latest, end)
        for branch in unfinished:
            latest[branch] = program.apply(work, branch)
    yield from collected(program, work, latest, end)


def caught_up(
    turns: Iterator[tuple[Work, Collected, Phase]], catch_up: Callable[[], Iterator[Collected]], *, at_end: bool = True
) -> Iterator[tuple[Work, Collected, Phase]]:
    """Add the results of deferred work before each pause, before a fault in the input, and `at_end`."""

    def rest(work: Work) -> Iterator[tuple[Work, Collected, Phase]]:
        return ((work, each, Phase.MIDWAY) for each in catch_up())

    latest, is_whole = list[Work](), True
    try:
        for work, result, phase in turns:
            latest, is_whole = [work], phase is not Phase.MIDWAY
            if phase is Phase.PAUSED and (first := next(more := catch_up(), None)) is not None:
                for following in chain([first], more):
                    yield work, result, Phase.MIDWAY
                    result = following
            yield work, result, phase
    except InputError:
        yield from chain.from_iterable(map(rest, latest if is_whole else ()))
        raise
    if at_end:
        yield from chain.from_iterable(map(rest, latest))


class _Reader(Program[Item, Item, Any, None]):
    branches = 0

    def scan(self, item: Item) -> Item:
        return item

    def apply(self, work: Item, branch: int) -> Any:
        raise NotImplementedError

    def collect(self, work: Item, applied: Sequence[Any]) -> None:
        pass


class _Yielded(NamedTuple):
    value: Any
    last: bool
    nbytes: int = 0


@dataclass
class _Generators(Program[_Yielded, None, _Yielded, list[Any]]):
    """Each branch takes one generator forward."""

    generators: Sequence[Iterator[Any]]

    @property
    def branches(self) -> int:
        return len(self.generators)

    def scan(self, item: _Yielded) -> None:
        pass

    def rows_in(self, work: None) -> int:
        return 1 << 62

    def apply(self, work: None, branch: int) -> _Yielded:
        value = next(self.generators[branch], self)
        return _Yielded(value, value is self)

    def collect(self, work: None, applied: Sequence[_Yielded]) -> list[Any]:
        return [each.value for each in applied if not each.last]


def side_by_side(generators: Sequence[Generator[Collected, None, None]]) -> Iterator[Collected]:
    """Run each generator on a thread, and yield the values of all. Those of one generator stay in order."""
    with ExitStack() as stack:
        for each in generators:
            stack.callback(each.close)
        turns = drive_one(_Generators(generators), _Yielded(None, False), len(generators))
        for _, values, _ in stack.enter_context(closing(turns)):
            yield from values


@contextmanager
def prefetched(
    parts: Iterator[Part[Item]], threads: int, may_read_ahead: Callable[[], bool]
) -> Iterator[Iterator[Item]]:
    """Read items ahead on threads, for a caller that takes them in a loop of its own."""
    with closing(drive(_Reader[Item](), parts, threads, may_read_ahead)) as turns:
        yield (item for item, _, _ in turns)
