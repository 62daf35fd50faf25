"""What a run may use."""

import os
from dataclasses import dataclass
from typing import Self

from engine._spec.quantities import parse_count, parse_size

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
