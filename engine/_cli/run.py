"""`floodmark run` replays a log through a job, or logs through a flow."""

from engine._api.job import Job
from engine._cli.execution import allow_many_open_files, execute
from engine._cli.flags import FileFlags, JobFlags, Logs
from engine._cli.flows import flow_and_sources
from engine._cli.metrics import MetricsFlags
from engine._cli.output import RunFlags
from engine._spec.flows import graph_of


def command(logs: Logs, file_flags: FileFlags, job_flags: JobFlags, run: RunFlags, metrics: MetricsFlags) -> None:
    """Replay a log through a job, or the logs NAME=PATH through the flow in --job, and print or write the results.

    For example: floodmark run events.parquet --time ts --key user --window 'tumbling(1m)'
    """
    if (found := flow_and_sources(job_flags, file_flags, logs)) is not None:
        flow, sources = found
        if any(log.job.align is not None for log in graph_of(flow).logs.values()):
            allow_many_open_files()
        execute(flow, list(sources.values()), run, metrics)
        return
    job, files = Job(**job_flags.options()), file_flags.source(logs)
    if job.align is not None:
        allow_many_open_files()
    execute(job, [files], run, metrics)
