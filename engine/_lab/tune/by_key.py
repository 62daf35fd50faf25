"""This module tries a watermark for each key on a job that has a single watermark."""

from typing import Any

from engine._lab.tune.baseline import TunedLog
from engine._lab.tune.engines import FLOODMARK
from engine._lab.tune.rounding import rounded_up
from engine._lab.tune.survey import Survey, surveys_of
from engine._lab.tune.trial_pass import TrialPass
from engine._spec.options import Options
from engine._spec.quantities import Duration
from engine._spec.watermarks import Bounded, Monotonic


def try_by_key(job: Options, log: TunedLog, survey: Survey, plain: Bounded) -> dict[str, Any] | None:
    """Return `Comparison.per_key`, or None unless per-key watermarks at least halve the delay of `plain`.

    `plain` is the bound that a single watermark needs. The trial sets `max_hold`, so that quiet keys still fire.
    """
    delay = survey.timing.span(plain.delay)
    hold = Duration((rounded_up(2 * delay, survey.round_delays) or delay) * survey.timing.tick)
    options: Any = {"watermark_per": "key", "max_hold": str(hold)}
    for name in ("partition", "known_partitions", "idle_after"):
        if getattr(job, name) is not None:
            options[name] = None
    job = job.replace(**options)
    (own,) = surveys_of(log, [job], survey.max_loss, FLOODMARK)
    if (ticks := own.safe_delay()) is None or 2 * ticks * own.timing.tick > plain.delay.nanos:
        return None
    strategy = Bounded(Duration(ticks * own.timing.tick)) if ticks else Monotonic()
    (trial,) = TrialPass(job, log, [strategy], own, scored=False).trials
    return {
        "options": {"watermark": str(strategy), **options},
        "late_share": sum(trial.late) / max(own.counted, 1),
        "wait_mean": trial.mean_wait(),
    }
