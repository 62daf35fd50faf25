"""Chooses how the logs of a flow enter its graph, and makes the job that reads each."""

import math
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from engine._errors import JobError
from engine._lowering.flow.demands import ORDER, FlowDemands, of_window_results
from engine._plan.demands import ANY_COLUMN, Demands, SideJob, later_demands
from engine._plan.derivation import CallColumns, holder_of
from engine._plan.lookups import with_tables_read
from engine._plan.timing import gap_column
from engine._spec import flow_steps as steps
from engine._spec.flow_graph import FlowGraph
from engine._spec.lookups import lookup_of
from engine._spec.options import STAGE_TIME, Options, stages_after
from engine._spec.quantities import NANOS, Duration
from engine._spec.windows import NoWindow


class Way(Enum):
    """How the logs reach the steps that judge their rows. Except for the front, Ray shares that step by key."""

    AS_A_JOB = auto()
    """The only log goes into one window, with at most a dedupe that includes the key. A job does just that."""
    DIRECTLY = auto()
    """Each log goes through steps that give at most one row for each, and all reach the same step."""
    BY_THE_FRONT = auto()


class Start(NamedTuple):
    way: Way
    step: int = -1
    """The position of the step that the logs reach, unless they go by the front."""

    @classmethod
    def of(cls, flow: FlowGraph) -> Self:
        reached = {_first_of_its_own(flow, at) for at in flow.logs}
        if len(reached) > 1 or (at := reached.pop()) is None:
            return cls(Way.BY_THE_FRONT)
        step, follows_log = flow[at], flow.inputs(at) == (0,)
        if isinstance(step, steps.Dedupe) and follows_log and len(flow.consumers[at]) == 1:
            ((following, _),) = flow.consumers[at]
            if isinstance(flow[following], steps.Windows) and set(flow[following].labels) <= set(step.on):
                return cls(Way.AS_A_JOB, following)
        if isinstance(step, steps.Windows) and follows_log:
            return cls(Way.AS_A_JOB, at)
        # A gap that comes from a column may need finer ticks than the log has.
        is_window = isinstance(step, steps.Windows) and gap_column(step.stage) is None
        is_direct = is_window or isinstance(step, steps.Sort | steps.RollingStep | steps.SequenceStep | steps.JoinStep)
        return cls(Way.DIRECTLY, at) if is_direct else cls(Way.BY_THE_FRONT)


def _first_of_its_own(flow: FlowGraph, at: int) -> int | None:
    """Return the first step after a log that is more than a simple one, unless the rows branch or end before it."""
    while len(flow.consumers[at]) == 1:
        ((at, _),) = flow.consumers[at]
        if flow[at].keeps_state or isinstance(flow[at], steps.Explode):
            return at
    return None


def finest_tick(flow: FlowGraph) -> int:
    """Return the nanoseconds in the longest tick of which all the steps' durations are whole numbers."""
    durations = [each.nanos for step, _ in flow.placed for each in step.durations]
    return next(NANOS[unit] for unit in ("s", "ms", "us", "ns") if not any(each % NANOS[unit] for each in durations))


def reading_job(flow: FlowGraph, at: int, start: Start, demands: FlowDemands) -> Options:
    """Return the job that reads the log at this position."""
    log = flow.logs[at]
    if start.way is Way.AS_A_JOB:
        return _as_a_job(flow, log, start.step, demands)
    if log.watermark_per is not None:
        raise JobError(
            "watermark_per='key' needs the log to go straight into one window, whose key it takes. "
            "Move the steps before that window into the log's own columns, lookup and where."
        )
    asked = demands.after[at].renamed(lambda name: () if name == ORDER else [name])
    made = (name for name in asked["required"] if holder_of(name, log.job.columns) or lookup_of(name, log.job.lookup))
    asked["required"] -= set(made)
    changes: dict[str, Any] = {"keep": True} if ANY_COLUMN in asked["wanted"] else {}
    return SideJob.of(log.job.replace(**changes, **_for_the_scan(flow, at, start)), asked)


def _for_the_scan(flow: FlowGraph, log: int, start: Start) -> dict[str, Any]:
    """Return the options of the windows that judge a log's rows, as far as its scan depends on them.

    The scan leaves out the steps that such windows cannot see, and `adaptive` aims at their deadlines.
    """
    judges = [flow[at] for at in flow.judges(log)]
    stages = [each.stage for each in judges if isinstance(each, steps.Windows)]
    # A step that takes the log's rows directly counts in the log's own ticks.
    options: dict[str, Any] = {"window": NoWindow(Duration(finest_tick(flow)) if start.way is Way.DIRECTLY else "1s")}
    are_alike = len(stages) == len(judges) and len({(each.window, each.allowed_lateness) for each in stages}) == 1
    if are_alike and gap_column(stages[0]) is None:
        options = {name: getattr(stages[0], name) for name in ("window", "allowed_lateness", "emit")}
    if periods := [each.early.nanos for each in stages if each.early is not None]:
        options |= {"emit": "updates", "early": Duration(math.gcd(*periods))}
    return options


def _as_a_job(flow: FlowGraph, log: steps.Log, at: int, demands: FlowDemands) -> Options:
    step, before = flow[at], flow[flow.inputs(at)[0]]
    assert isinstance(step, steps.Windows)
    options: dict[str, Any] = {name: getattr(step.stage, name) for name in steps.WINDOW_OPTION_NAMES}
    if isinstance(before, steps.Dedupe):
        options |= {"dedupe": before.on, "dedupe_for": before.within}
    options |= {"then": stages_after(step.stage), "watermark_per": log.watermark_per}
    job = log.job.replace(**options)
    if at == len(flow) - 1:
        return job
    asked = later_demands(job, CallColumns(job, lambda name: True))
    asked.add(of_window_results(step, demands.after[at]))
    asked.ask([STAGE_TIME], "wanted")
    return SideJob.of(job, asked)


def with_lookups_read(flow: FlowGraph, jobs: list[Options], demands: FlowDemands) -> tuple[FlowGraph, list[Options]]:
    """Read the table of every lookup, with the columns that later steps want of it."""
    jobs = list(map(with_tables_read, jobs))
    for (at, log), job in zip(flow.logs.items(), jobs, strict=True):
        if job.lookup:
            flow = flow.with_step(at, steps.Log(log.name, log.job.replace(lookup=job.lookup), log.watermark_per))
    for at, (step, _) in enumerate(flow.placed):
        if isinstance(step, steps.Lookups):
            flow = flow.with_step(at, steps.Lookups(with_tables_read(_wanting(step.stage, demands.after[at]))))
        elif isinstance(step, steps.Windows):
            flow = flow.with_step(at, steps.Windows(with_tables_read(step.stage)))
    return flow, jobs


def _wanting(stage: Options, later: Demands) -> Options:
    asked = later.renamed(lambda name: [name] if name == ANY_COLUMN or lookup_of(name, stage.lookup) else ())
    asked.pop("required", None)
    return SideJob.of(stage, asked)
