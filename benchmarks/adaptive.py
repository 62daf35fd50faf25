"""`adaptive` against the best fixed bound, as the table in docs/tuning.md.

    python -m benchmarks.adaptive [FOLDER]

FOLDER holds d-1.csv to d-5.csv from github.com/JR-DIGITAL/ooo-dataset. The figures do not depend on the machine.
"""

import sys
from pathlib import Path

from engine import Job, tune
from engine._lab.samples import SCENARIOS
from examples import flights
from tests.samples import sample_table

LOSSES = (0.001, 0.01)
SEED = 11
SAMPLES = Job(time="ts", arrival="arrival", window="tumbling(10s)")
PHONES = Job(
    time="S.Client.Detection.Time", arrival="S.Message.received.time.ms", time_unit="ms", window="tumbling(1s)"
)


def against_fixed_bound(job, log, loss):
    """Its loss over the target, and its wait over that of the least bound that loses no more."""
    (adaptive,) = tune(job, log, f"adaptive({loss})").table.to_pylist()
    bound = tune(job, log, "monotonic()", max_loss=adaptive["late_share"] * (1 + 1e-9)).smallest_bound
    (fixed,) = tune(job, log, bound).table.to_pylist()
    return adaptive["late_share"] / loss, adaptive["wait_mean"] / fixed["wait_mean"]


def logs(phones):
    for scenario in SCENARIOS:
        log = sample_table(scenario, seed=SEED)
        yield scenario, SAMPLES, log
        if scenario == "slow-partition":
            yield "the same, partitions declared", SAMPLES.replace(partition="partition", known_partitions="scan"), log
    for path in sorted(Path(phones).glob("d-*.csv")) if phones else ():
        yield f"phones, {path.stem}", PHONES, path
    yield "flights", flights.JOB, flights.load_flights()


if __name__ == "__main__":
    print("| Log |", *(f"Loss at {loss:.1%} | Wait at {loss:.1%} |" for loss in LOSSES))
    print("|---|" + "--:|--:|" * len(LOSSES))
    for name, job, log in logs(sys.argv[1] if len(sys.argv) > 1 else None):
        print(f"| {name} |", *(f"{ratio:.2f} |" for loss in LOSSES for ratio in against_fixed_bound(job, log, loss)))
