"""`floodmark run` replays a log through a job."""

from engine._api.job import Job
from engine._cli.execution import allow_many_open_files, execute
from engine._cli.flags import FileFlags, JobFlags, Logs
from engine._cli.metrics import MetricsFlags
from engine._cli.output import RunFlags


def command(logs: Logs, file_flags: FileFlags, job_flags: JobFlags, run: RunFlags, metrics: MetricsFlags) -> None:
    """Replay a log through a job, and print or write its windows.

    For example: floodmark run events.parquet --time ts --key user --window 'tumbling(1m)'
    """
    job, files = Job(**job_flags.options()), file_flags.source(logs)
    if job.align is not None:
        allow_many_open_files()
    execute(job, [files], run, metrics)
