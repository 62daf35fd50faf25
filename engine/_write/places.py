"""Checks that the output, the checkpoint and the input do not overlap on disk."""

import os
from collections.abc import Sequence
from pathlib import Path

from engine._errors import JobError
from engine._sources.description import Files
from engine._sources.listing import is_hidden_folder
from engine._sources.locations import Location, local_path, real
from engine._write.tables import TABLES


def check_apart(out: Path, checkpoint: Path | None, files: Files | None, locations: Sequence[Location]) -> None:
    """Raise JobError if the run could read its own output or checkpoint as input, or overwrite its input."""
    tables = [real(out / table) for table in TABLES]
    if checkpoint is not None and any(map(real(checkpoint).is_relative_to, tables)):
        raise JobError(f"The checkpoint {checkpoint} lies among the output's Parquet files. Name another folder.")
    written = [*tables, real(out / "stats.json")]
    prefixes = tuple(f"{path}{os.sep}" for path in written)
    for location in locations:
        if location.is_local and f"{real(location.path)}{os.sep}".startswith(prefixes):
            raise JobError(
                f"The input {location.name} lies where the output goes, in {out}. "
                "Name another folder for the output, or leave this one out of the source."
            )
    for given in files.paths if files else ():
        source = local_path(given)
        for option, folder in (("out", out), ("checkpoint", checkpoint)):
            if source is None or folder is None or not real(folder).is_relative_to(real(source)):
                continue
            if not any(map(is_hidden_folder, real(folder).relative_to(real(source)).parts)):
                raise JobError(
                    f"{option} ({folder}) lies within the source {given}, so its files would be read as part of the "
                    "log. Put it elsewhere, or start its name with _."
                )
