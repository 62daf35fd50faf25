"""`make lint` checks that mypy finds a user's mistakes: strict mode fails on an `ignore` that hides no error."""

from floodmark import Job


def calls() -> None:
    job = Job(time="ts", window="tumbling(1m)", emit="updates", having="count > 1").replace(key=["a"])
    Job(time="ts", window="tumbling(1m)", watermrk="never()")  # type: ignore[call-arg]
    Job(time="ts", window="tumbling(1m)", emit="update")  # type: ignore[arg-type]
    Job(window="tumbling(1m)")  # type: ignore[call-arg]
    job.replace(confirm_rows="two")  # type: ignore[arg-type]
    print(job.run("log.parquet").stats.rowz)  # type: ignore[attr-defined]
