"""What a run may use."""

import os
from dataclasses import dataclass
from typing import Self

from engine._spec.options import Options
from engine._spec.quantities import parse_count, parse_size
from engine._spec.watermarks import Never

MOST_THREADS = 1024


@dataclass(frozen=True)
class Resources:
    threads: int = 1
    memory_limit: int | None = None

    @classmethod
    def parse(cls, threads: int | None, memory_limit: int | str | None) -> Self:
        return cls(
            _usable_cores() if threads is None else parse_count(threads, "threads", MOST_THREADS),
            None if memory_limit is None else parse_size(memory_limit, "memory_limit"),
        )


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_THREADS)


def memory_advice(job: Options, resources: Resources) -> str:
    """What to try when the machine runs out of memory. It names nothing that is so already."""
    cures = {
        "Set a watermark, so that windows close.": isinstance(job.watermark, Never),
        "Set memory_limit, to learn what grows.": resources.memory_limit is None,
        "Use fewer threads.": resources.threads > 1,
        "Store the log in order of arrival, as order='arrival' holds all of it.": job.order == "arrival",
    }
    last = "Results that are held take memory too: write (--out) lets go of them. Otherwise use a larger machine."
    return " ".join([*filter(cures.get, cures), last])
