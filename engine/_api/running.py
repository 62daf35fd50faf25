"""Runs whole logs, for both jobs and joins."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from engine._errors import within_memory
from engine._exec.replay import open_replay
from engine._graph.query import Account, Outcome, Query
from engine._run.resources import Resources
from engine._sinks.parsing import parse_sinks
from engine._write.call import Call
from engine._write.checkpoints import carry_out
from engine._write.local import LocalWriter
from engine._write.request import Request
from engine._write.routing import check_tables, fitted_to_sinks


def run(query: Query[Outcome, Any], sources: Sequence[object], resources: Resources) -> Outcome:
    with within_memory(query.memory_advice(resources)):
        return query.concatenated(list(open_replay(query, sources, resources)[0]))


def write(
    query: Query[Any, Account],
    sources: Sequence[object],
    request: Request,
    ray: str | None,
    limits: tuple[int | None, int | str | None, object],
    to: object = None,
) -> Account:
    """Write the results, in this process or on Ray. `limits` are `threads`, `memory_limit` and `spill`."""
    check_tables(query, sinks := parse_sinks(to, query.output_name))
    query, request = fitted_to_sinks(query, sinks), replace(request, sinks=sinks)
    with closing(resources := Resources.parse(*limits, on_ray=ray is not None)):
        if ray is not None:
            from engine._ray.write import write_on_ray  # Local runs need not wait for these imports.

            return write_on_ray(query, sources, request, resources, ray, every_core=limits[0] is None)
        with within_memory(query.memory_advice(resources)), Call(query, sources, request, resources) as call:
            return call.idle_stats() if call.is_done else carry_out(call, LocalWriter(call))
