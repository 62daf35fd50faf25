"""Fits a job to the kind of its source, and opens the source for the job's columns."""

from dataclasses import replace
from typing import TypeVar

from engine._errors import JobError
from engine._plan.needs import needs_of, time_order_of
from engine._plan.widening import with_awaited_columns
from engine._run.resources import Resources
from engine._sources.contract import OFFSET, PARTITION, Source
from engine._sources.kafka.description import Kafka
from engine._sources.opening import open_source
from engine._spec.options import Options
from engine._spec.watermarks import Hindsight

AnyJob = TypeVar("AnyJob", bound=Options)


def fitted_to(job: AnyJob, source: object) -> AnyJob:
    """Give a job on a topic that topic's partitions, and let the rows that it sets aside say where they were."""
    if not isinstance(source, Kafka):
        return job
    keep = job.keep is True or list(dict.fromkeys([*job.keep, PARTITION, OFFSET]))
    return job.replace(partition=partition_for(job, source), keep=keep)


def partition_for(job: Options, source: object) -> str | None:
    has_its_own = any(each is not None for each in (job.partition, job.align, job.watermark_per))
    return PARTITION if isinstance(source, Kafka) and not has_its_own else job.partition


def option_that_looks_ahead(job: Options) -> str | None:
    """Return the first of the job's options that needs a source which can be read twice."""
    used = {
        "hindsight()": isinstance(job.watermark, Hindsight),
        "known_partitions='scan'": job.known_partitions == "scan",
        "order='arrival'": job.order == "arrival",
        "align": job.align is not None,
    }
    return next(filter(used.get, used), None)


def open_log(job: Options, source: object, resources: Resources, *, in_time_order: bool = False) -> Source:
    """Open the source for the columns of this job, unless it is open already, and check that it can serve the job.

    With `in_time_order`, a table's files are ordered as for a watermark that moves, even if the job has none.
    """
    if not isinstance(source, Source):
        needs = with_awaited_columns(job, needs_of(job, resources.threads), is_growing=False)
        # Without a limit, nothing measures how much computed columns add to a batch.
        if not (job.columns or job.lookup or option_that_looks_ahead(job)):
            needs = replace(needs, batch_rows=needs.batch_rows * resources.batch_scale)
        source = open_source(source, replace(needs, time_order=time_order_of(job)) if in_time_order else needs)
    name = option_that_looks_ahead(job)
    if job.align is not None and not (source.files and source.rereadable) and (name == "align" or source.rereadable):
        raise JobError("align reads files side by side, and this source is not files. Remove align.")
    if name is not None and not source.rereadable:
        raise JobError(
            f"{name} reads the source twice, and this one can be read only once. "
            "Save it to a file, collect it into a table, or give it an end."
        )
    return source
