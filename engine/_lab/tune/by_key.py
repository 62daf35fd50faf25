"""Tries a watermark for each key on a job that has one for all."""

from typing import Any

from engine._lab.tune.contest import Contest
from engine._lab.tune.rounding import rounded_up
from engine._lab.tune.survey import Survey
from engine._run.log import Log
from engine._run.resources import Resources
from engine._spec.options import Options
from engine._spec.quantities import Duration
from engine._spec.watermarks import Bounded, Monotonic


def try_by_key(job: Options, log: Log, survey: Survey, plain: Bounded, threads: int) -> dict[str, Any] | None:
    """`Comparison.per_key`, given the bound that all keys together need. `max_hold` keeps quiet keys from waiting."""
    delay = survey.timing.span(plain.delay)
    hold = Duration((rounded_up(2 * delay, survey.ladder) or delay) * survey.timing.tick)
    options: Any = {"watermark_per": "key", "max_hold": str(hold)}
    options |= {
        name: None for name in ("partition", "known_partitions", "idle_after") if getattr(job, name) is not None
    }
    job = job.replace(**options)
    log = Log(job, log.source, Resources(threads))
    own = Survey(log, log.plan.for_time_alone(), survey.max_loss)
    if (ticks := own.safe_delay()) is None or 2 * ticks * own.timing.tick > plain.delay.nanos:
        return None
    strategy = Bounded(Duration(ticks * own.timing.tick)) if ticks else Monotonic()
    (trial,) = Contest(job, log, [strategy], own, threads, judged=False).trials
    return {
        "options": {"watermark": str(strategy), **options},
        "late_share": sum(trial.late) / max(own.counted, 1),
        "wait_mean": trial.mean_wait(),
    }
