"""Runs a one-window job on a small file, for tests of how values are read."""

from engine import Files, Job

T1, T2, T3, T4, T5, T6, T7 = (f"2025-03-01 10:00:0{second}" for second in range(1, 8))


def job_of(aggregate="sum(v)", **options):
    return Job(**{"time": "ts", "window": "tumbling(1d)", "aggregates": {"value": aggregate}} | options)


def answer(source, aggregate="sum(v)", **options):
    result = job_of(aggregate, **options).run(source)
    assert result.stats.rejected == 0
    (value,) = result.windows["value"].to_pylist()
    return value


def saved(folder, text, name="log.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Files(folder / name, **options)


def column(*values, header="ts,v"):
    return "".join(f"{line}\n" for line in [header, *(f"{T1},{value}" for value in values)])
