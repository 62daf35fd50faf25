"""The arguments of `write`, checked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Self

import numpy as np

from engine._errors import JobError
from engine._run.job_sources import option_that_looks_ahead
from engine._snapshot.checks import MOST_COUNT
from engine._sources.locations import parse_folder
from engine._spec.options import Options
from engine._spec.quantities import Duration, parse_count, parse_span
from engine._write.history import ResumeOptions
from engine._write.sink import Sink

_NOT_A_FOLDER = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://|(delta|iceberg|parquet):", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    out: Path
    overwrite: bool
    checkpoint: Path | None
    checkpoint_every: int | None
    """The number of rows between checkpoints."""
    finish: bool
    checkpoint_seconds: float | None = None
    resume: ResumeOptions = field(default_factory=ResumeOptions)
    sinks: Mapping[str, Sink] = field(default_factory=dict)
    """The sink of each table that has one."""

    def resuming(self, upgrade: bool, keep: object, rewind_to: object) -> Self:
        given = {"upgrade": upgrade or None, "keep_checkpoints": keep, "rewind_to": rewind_to}
        name = next((name for name, value in given.items() if value is not None), None)
        if name is not None and self.checkpoint is None:
            raise JobError(
                f"{name} (--{name.replace('_', '-')}) applies to a checkpoint. Add checkpoint=DIR (--checkpoint)."
            )
        counts = (
            None if given[name] is None else parse_count(given[name], name, MOST_COUNT) for name in list(given)[1:]
        )
        return replace(self, resume=ResumeOptions(upgrade, *counts))

    @classmethod
    def parse(
        cls, jobs: Sequence[Options], out: object, overwrite: bool, checkpoint: object, every: object, finish: bool
    ) -> Self:
        if checkpoint is None and (every is not None or not finish):
            name = "checkpoint_every" if finish else "finish=False (--no-finish)"
            raise JobError(f"{name} needs a folder to keep the open windows in. Add checkpoint=DIR (--checkpoint).")
        if not finish and (option := next(filter(None, map(option_that_looks_ahead, jobs)), None)):
            raise JobError(
                f"{option} looks ahead through the whole log, and with finish=False some of the log is yet to come. "
                "Remove one of the two."
            )
        if isinstance(out, str) and (scheme := _NOT_A_FOLDER.match(out)):
            raise JobError(
                f"out cannot be a {scheme[0]} URI, because it needs locks and atomic renames. Name a local or mounted "
                "folder, and deliver the results with a sink, such as to=Parquet(URI) (--to URI)."
            )
        is_time = isinstance(every, timedelta | np.timedelta64 | Duration) or (
            isinstance(every, str) and every.strip()[-1:].isalpha()
        )
        return cls(
            parse_folder(out, "out"),
            overwrite,
            None if checkpoint is None else parse_folder(checkpoint, "checkpoint"),
            None if every is None or is_time else parse_count(every, "checkpoint_every", MOST_COUNT),
            finish,
            parse_span(every, "checkpoint_every").nanos / 1e9 if is_time else None,
        )
