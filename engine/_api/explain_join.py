"""Says which side of a join its output waits for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from engine._api.explain import Explanation, length, moment, obstacle
from engine._errors import JobError
from engine._exec.executor import Executor
from engine._join.plan import JoinPlan
from engine._operators.join_node import JoinNode
from engine._plan.timing import END, UNSET
from engine._run.log_state import LogState
from engine._spec.joins import LEFT, RIGHT, SIDES
from engine._spec.matches import Asof
from engine._spec.quantities import Instant
from engine._spec.watermarks import Never


class Wait(NamedTuple):
    """A row's side and time, and the watermark that it `needs` on the other side. Times are in the join's ticks."""

    side: int
    time: int
    needs: int


def wait_of(plan: JoinPlan, side: int, time: int) -> Wait:
    match = plan.join.match
    if not plan.timing.lowest <= time < END - 1:
        raise JobError("That time lies outside those that this join can count. Give a time within the logs.")
    if plan.window is not None:
        time = int(next(iter(plan.timing.windows_after(time)[1]), END)) - 1
    if isinstance(match, Asof):
        return Wait(side, time, time if side == LEFT and match.strict and not match.looks_forward else time + 1)
    return Wait(side, time, min(time + (plan.high if side == LEFT else -plan.low) + 1, END - 1))


def join_plan_of(executor: Executor[Any, Any]) -> JoinPlan:
    node = executor.graph.owners[SIDES[LEFT]]
    assert isinstance(node, JoinNode)
    return node.plan


def explain_join(executor: Executor[Any, Any], time: Instant | None) -> Explanation:
    plan, logs = join_plan_of(executor), executor.logs
    for name, side, log in zip(SIDES, plan.sides, logs, strict=True):
        if not side.is_settled and log.time.watermark != END:
            return Explanation(
                message=f"The {name} side holds the output back: it has sent no row with a time.", side=name
            )
    watermarks = [plan.in_ticks(side, log.time.watermark) for side, log in enumerate(logs)]
    if min(watermarks) == END:
        return Explanation(message="The input has ended, and every row has been joined.", fired=True)
    if time is not None:
        return explain_wait(plan, logs, watermarks, wait_of(plan, LEFT, plan.timing.instant(time)))
    earliest = [
        min((each.earliest(side) for each in executor.operators(name)), default=END) for side, name in enumerate(SIDES)
    ]
    waits = [wait_of(plan, side, time) for side, time in enumerate(earliest) if time != END]
    waits = [wait for wait in waits if wait.needs > watermarks[1 - wait.side]]
    if not waits:
        return Explanation(message="No row is waiting.")
    # Rows that may yet be emitted alone come first, and then the side that is further behind.
    shows = (plan.shows_unmatched[LEFT] or isinstance(plan.join.match, Asof), plan.shows_unmatched[RIGHT])
    wait = min(waits, key=lambda wait: (not shows[wait.side], watermarks[1 - wait.side]))
    return explain_wait(plan, logs, watermarks, wait)


def explain_wait(plan: JoinPlan, sides: Sequence[LogState], watermarks: Sequence[int], wait: Wait) -> Explanation:
    timing, other = plan.timing, 1 - wait.side
    name, holder, watermark, needs = SIDES[other], sides[other], watermarks[other], wait.needs
    row = f"A {SIDES[wait.side]} row at {moment(timing, wait.time)}"
    start = end = None
    if plan.window is not None:
        first = int(timing.windows_after(wait.time)[0][0])
        start, end = timing.datetime(first), timing.datetime(needs)
        row = f"A {SIDES[wait.side]} row in the window [{moment(timing, first)}, {moment(timing, needs)})"
    if isinstance(match := plan.join.match, Asof) and match.looks_forward and wait.side == LEFT:
        needs = max(needs, min(watermark, END - 2) + 1)
        message = f"{row} waits for the right watermark to reach the next right row of its key"
        message += ", or to rule out a nearer one." if match.nearest else "."
    else:
        message = f"{row} has all its matches once the {name} watermark is {moment(timing, needs)}."
    if watermark >= needs:
        message += " It has got there."
    elif isinstance(holder.plan.job.watermark, Never):
        message += f" The {name} side holds the output back: its watermark is never()."
        message += " Set one that moves, such as 'bounded(5s)'."
    else:
        state = "has no watermark yet"
        if watermark != UNSET:
            state = f"is at {moment(timing, watermark)}, {length(timing, needs - watermark)} short"
        own = -(-needs * timing.tick // holder.plan.timing.tick)
        message += f" The {name} side holds the output back: it {state}. {obstacle(holder, own)}"
    waiting = watermark < needs
    return Explanation(
        message=message,
        window_start=start,
        window_end=end,
        needs=timing.datetime(needs),
        watermark=timing.datetime(watermark),
        held_by=holder.time.held_by() if waiting else None,
        fired=not waiting,
        side=name if waiting else None,
    )
