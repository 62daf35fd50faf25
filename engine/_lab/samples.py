"""This module generates seeded synthetic logs of any size, each with one kind of disorder.

Events happen in order, a scenario decides how long each takes to arrive, and the log lists them as they arrive.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s
from engine._errors import JobError, suggest
from engine._spec.quantities import show

PARTITIONS = 8
DEVICES = 200
USERS = 1000
DEFAULT_ROWS = 360_000
TROUBLED_PARTITION = 3
TROUBLED_DEVICE = 11
SCHEMA = pa.schema(
    {  # type: ignore[arg-type]
        "ts": pa.timestamp("ms", "UTC"),
        "arrival": pa.timestamp("ms", "UTC"),
        "partition": pa.int32(),
        "device": pa.string(),
        "user": pa.string(),
        "amount": pa.float64(),
    }
)

# Times are in milliseconds.
_SECOND, _MINUTE = 1000, 60_000
_START = 1_704_067_200_000  # 2024-01-01
_SPACING = 10
_BLOCK_ROWS = 1 << 17
_MOST_ROWS = 10**12


@dataclass
class _Events:
    """A block holds events in the order in which they happen. A scenario changes them in place."""

    random: np.random.Generator
    progress: NDArray[np.float64]
    """Each event's position in the log runs from 0 to 1."""
    time: Int64s
    """Event times count from the start of the log."""
    device: Int64s
    delay: NDArray[np.float64]
    clock_error: Int64s


def _ordered(events: _Events) -> None:
    """Every event takes 50 ms."""
    events.delay[:] = 50


def _jitter(events: _Events) -> None:
    """Delays are spread evenly up to 2 s."""
    events.delay = events.random.uniform(0, 2 * _SECOND, len(events.time))


def _heavy_tail(events: _Events) -> None:
    """Most events take under a second, and a few take minutes."""
    events.delay = np.minimum(300 * events.random.pareto(1.5, len(events.time)), 10 * _MINUTE)


def _drift(events: _Events) -> None:
    """Make the typical delay swell from 0.2 s to 10 s and back, twice."""
    events.delay *= 50 ** np.sin(2 * np.pi * events.progress) ** 2


def _bursts(events: _Events) -> None:
    """Every 5 minutes, 20 s bring half of the events, and they queue for up to 8 s."""
    period, burst = 5 * _MINUTE, 20 * _SECOND
    cycle, phase = np.divmod(events.time, period)
    warped = np.interp(phase, [0, period / 4, 3 * period / 4, period], [0, 140_000, 140_000 + burst, period])
    events.time = cycle * period + warped.astype(np.int64)
    queued = np.where(warped < 140_000 + burst, np.maximum(warped - 140_000, 0) / burst, 0)
    events.delay += events.random.uniform(0, 8 * _SECOND * queued)


def _offline(events: _Events) -> None:
    """Each device is offline for 20 s to 2 minutes an hour, and then sends all that it kept."""
    outage = 20 * _SECOND + events.device * 37 % 101 * _SECOND
    phase = (events.time + events.device * (60 * _MINUTE // DEVICES)) % (60 * _MINUTE)
    events.delay += np.maximum(outage - phase, 0)


def _slow_partition(events: _Events) -> None:
    """Partition 3 is 45 s behind the others."""
    events.delay += 45 * _SECOND * (events.device % PARTITIONS == TROUBLED_PARTITION)


def _silent_partition(events: _Events) -> None:
    """Partition 3 has no rows from 40% to 80% of the way through."""
    events.device += (events.device % PARTITIONS == TROUBLED_PARTITION) & (np.abs(events.progress - 0.6) < 0.2)


def _bad_clock(events: _Events) -> None:
    """Make device-011 stamp its events 10 minutes ahead, from a third of the way through."""
    events.clock_error += 10 * _MINUTE * ((events.device == TROUBLED_DEVICE) & (events.progress >= 1 / 3))


def _export(events: _Events) -> None:
    """The log lists one partition after another. 2% of the events take up to 4 minutes, and partition 3 has a pause."""
    count = len(events.time)
    events.delay += (events.random.random(count) < 0.02) * events.random.uniform(0, 4 * _MINUTE, count)
    is_in_pause = np.abs(events.time + events.delay - 33 * _MINUTE) < 3 * _MINUTE
    events.device += (events.device % PARTITIONS == TROUBLED_PARTITION) & is_in_pause


SCENARIOS: dict[str, Callable[[_Events], None]] = {
    "ordered": _ordered,
    "jitter": _jitter,
    "heavy-tail": _heavy_tail,
    "drift": _drift,
    "bursts": _bursts,
    "offline": _offline,
    "slow-partition": _slow_partition,
    "silent-partition": _silent_partition,
    "bad-clock": _bad_clock,
    "export": _export,
}


def sample_batches(scenario: str = "jitter", rows: int = DEFAULT_ROWS, seed: int = 0) -> Iterator[pa.RecordBatch]:
    """Return a log of 100 events a second, in arrival order except for `export`. Memory does not grow with `rows`."""
    name = scenario.strip().lower().replace("_", "-").replace(" ", "-")
    if name not in SCENARIOS:
        raise JobError(f"There is no scenario called {show(scenario)}. {suggest(name, SCENARIOS)}")
    if not 0 <= rows <= _MOST_ROWS:
        raise JobError(f"A sample cannot have {show(rows)} rows. Give a number from 0 to {_MOST_ROWS:,}.")
    if seed < 0:
        raise JobError(f"The seed cannot be {show(seed)}. Give a number that is zero or more.")
    if name == "export":
        return _by_partition(SCENARIOS[name], rows, seed)
    return _batches(SCENARIOS[name], rows, np.random.default_rng(seed))


def _by_partition(scenario: Callable[[_Events], None], rows: int, seed: int) -> Iterator[pa.RecordBatch]:
    """Make the same log once for each partition, which needs no more memory than making it once."""
    for partition in range(PARTITIONS):
        for batch in _batches(scenario, rows, np.random.default_rng(seed)):
            yield batch.filter(pa.array(batch["partition"].to_numpy() == partition))


def _batches(scenario: Callable[[_Events], None], rows: int, random: np.random.Generator) -> Iterator[pa.RecordBatch]:
    devices = pa.array([f"device-{number:03}" for number in range(DEVICES)])
    users = pa.array([f"user-{number:03}" for number in range(USERS)])
    in_flight = np.empty((3, 0), np.int64)
    for first in range(0, rows, _BLOCK_ROWS):
        numbers = np.arange(first, min(first + _BLOCK_ROWS, rows))
        events = _Events(
            random,
            progress=numbers / rows,
            time=numbers * _SPACING,
            device=random.integers(0, DEVICES, len(numbers)),
            delay=random.lognormal(np.log(200), 0.5, len(numbers)),
            clock_error=np.zeros(len(numbers), np.int64),
        )
        scenario(events)
        sent = [events.time + events.clock_error, events.time + events.delay.astype(np.int64), events.device]
        in_flight = np.concatenate([in_flight, np.stack(sent)], axis=1)
        in_flight = in_flight[:, np.argsort(in_flight[1], kind="stable")]
        # No later event can arrive before this block's last one happened.
        count = np.searchsorted(in_flight[1], events.time[-1]) if numbers[-1] + 1 < rows else in_flight.shape[1]
        (time, arrival, device), in_flight = in_flight[:, :count], in_flight[:, count:]
        columns = [
            _START + time,
            _START + arrival,
            (device % PARTITIONS).astype(np.int32),
            devices.take(device),
            users.take(random.integers(0, USERS, count)),
            random.integers(1, 50_000, count) / 100,
        ]
        yield pa.record_batch(columns, schema=SCHEMA)
