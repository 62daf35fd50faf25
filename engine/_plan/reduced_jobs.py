"""Cuts a job down for two special plans: one that has seen no types, and one that only follows the watermark."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from engine._plan.derivation import Addition, Derivation
from engine._plan.needs import needs_of
from engine._plan.timing import gap_column, time_columns
from engine._spec.aggregates import BuiltIn, Merge, Min
from engine._spec.options import Options, windows_alone


def untyped_job(job: Options, *, zoned: bool) -> tuple[Options, pa.Schema]:
    """Return a job whose first stage has the same output names and computes nothing, and a schema of nulls for it."""

    def stand_in(aggregate: Any) -> Any:
        is_simple = isinstance(aggregate, BuiltIn) and not isinstance(aggregate, Merge)
        return replace(aggregate, where=None) if is_simple else Min(job.time)

    aggregates = {name: stand_in(each) for name, each in job.aggregates.items()}
    reduced = windows_alone(job).replace(columns=None, where=None, lookup=None, aggregates=aggregates)
    names = [*needs_of(job).given(lambda name: False).required, *needs_of(reduced).columns]
    types: dict[str, pa.DataType] = dict.fromkeys(names, pa.null())
    if zoned:
        types[job.time] = pa.timestamp("us", "UTC")
    known = None
    if job.partition not in (None, job.time) and isinstance(job.known_partitions, tuple):
        with suppress(pa.ArrowException, OverflowError):
            types[str(job.partition)], known = pa.array(job.known_partitions).type, job.known_partitions
    return reduced.replace(known_partitions=known), pa.schema(types)


def watermark_job(job: Options, derivation: Derivation) -> Options:
    """Return the job without the keys, aggregates, computed columns and lookups that its watermark does not need."""
    key = job.key if job.watermark_per == "key" else ()
    used = [*time_columns(job).values(), gap_column(job), job.partition, *key]
    if job.where is not None:
        used += job.columns if job.where.columns is None else job.where.columns
    additions = derivation.needed_for(filter(None, used))
    return windows_alone(job).replace(
        key=key,
        aggregates=None,
        keep=None,
        dedupe=None,
        dedupe_for=None,
        columns={name: each for name, each in job.columns.items() if Addition(name) in additions},
        lookup={name: each for name, each in job.lookup.items() if Addition(name, True) in additions},
    )
