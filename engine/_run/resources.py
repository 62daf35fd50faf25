"""Parses and divides the threads, the memory and the spill folder that a run may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from engine._errors import JobError
from engine._run.scratch import SpillFolder
from engine._sources.locations import parse_folder
from engine._spec.options import Options
from engine._spec.quantities import parse_count, parse_size
from engine._spec.watermarks import Never

MOST_THREADS = 1024


_FREE_THREADS, _BYTES_PER_THREAD = 2, 64 << 20
_MOST_SCALE = 4
LEAST_LIMIT = 1 << 20
"""With `spill`, what cannot go to disk may take this much under any limit."""


@dataclass(frozen=True)
class Resources:
    threads: int = 1
    memory_limit: int | None = None
    spill: SpillFolder | None = None
    reserved: int = 0
    """The bytes of the memory limit that are reserved for threads."""
    batch_scale: int = 1
    """How many times the usual size a batch may have."""

    @classmethod
    def parse(
        cls, threads: int | None, memory_limit: int | str | None, spill: object = None, *, on_ray: bool = False
    ) -> Self:
        if spill is not None and memory_limit is None:
            raise JobError("spill needs a size past which state goes to disk. Add memory_limit (--memory-limit).")
        given = cls(
            _usable_cores() if threads is None else parse_count(threads, "threads", MOST_THREADS),
            None if memory_limit is None else parse_size(memory_limit, "memory_limit"),
            None if spill is None else SpillFolder(parse_folder(spill, "spill")),
        )
        return given if on_ray else given._in_one_process()

    @property
    def spill_limit(self) -> int:
        """The limit in bytes on the state that cannot go to disk."""
        return max(self.memory_limit or 0, LEAST_LIMIT)

    def _in_one_process(self) -> Self:
        """With `spill`, threads past the first two take their memory from the limit, and at most a quarter of it."""
        if self.spill is None or self.memory_limit is None:
            return self
        more = min(max(self.threads - _FREE_THREADS, 0), self.memory_limit // (4 * _BYTES_PER_THREAD))
        return replace(self, threads=min(self.threads, _FREE_THREADS + more), reserved=more * _BYTES_PER_THREAD)

    def for_one_result(self) -> Self:
        """Let a run that gives only one result read a row group at a time, or what its threads can hold of one."""
        return self if self.memory_limit is not None else replace(self, batch_scale=max(_MOST_SCALE // self.threads, 1))

    def room_beside(self, fixed: int) -> int:
        """Return the bytes for state that can spill, beside `fixed` bytes that cannot. Half is left for a dump."""
        assert self.memory_limit is not None
        return max((self.memory_limit - self.reserved - fixed) // 2, self.memory_limit // 16)

    @contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self.spill is not None:
            self.spill.close()


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_THREADS)


def memory_advice(job: Options, resources: Resources) -> str:
    """Say what to try when the machine runs out of memory, leaving out what is already so."""
    cures = {
        "Set a watermark, so that windows close.": isinstance(job.watermark, Never),
        "Set memory_limit, to learn what grows.": resources.memory_limit is None,
        "Set spill, so that state goes to disk.": resources.spill is None,
        "Use fewer threads.": resources.threads > 1,
        "Store the log in order of arrival, as order='arrival' holds all of it.": job.order == "arrival"
        and resources.spill is None,
    }
    last = "Results that are held take memory too: write (--out) lets go of them. Otherwise use a larger machine."
    return " ".join([*filter(cures.get, cures), last])
