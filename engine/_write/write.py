"""`Job.write`. Output is staged under a hidden name, and `stats.json` appears last."""

import json
import os
import shutil
import tempfile
from contextlib import closing
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from engine._errors import JobError, StateError
from engine._options import Options
from engine._results import Stats
from engine._run.replay import Replay
from engine._run.resources import Resources
from engine._write.tables import TABLES, ResultWriter

STATS = "stats.json"
_STAGING = ".staging-"


def stats_json(stats: Stats) -> str:
    def text(value: object) -> str:
        return value.isoformat() if isinstance(value, datetime) else str(value)

    return json.dumps(asdict(stats), indent=2, default=text) + "\n"


def write(job: Options, source: object, out: str | os.PathLike[str], resources: Resources, *, overwrite: bool) -> Stats:
    folder = Path(out)
    if not overwrite and any((folder / name).exists() for name in (*TABLES, STATS)):
        raise JobError(f"{folder} holds output already. Name another folder, or use overwrite=True (--overwrite).")
    replay = Replay.open(job, source, resources)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
            _stage(replay, Path(staging))
            (folder / STATS).unlink(missing_ok=True)
            for name in (*TABLES, STATS):
                shutil.rmtree(folder / name, ignore_errors=True)
                Path(staging, name).rename(folder / name)
    except OSError as error:
        raise StateError(
            f"Cannot write to {folder}: {error}. Check the path, its permissions and the free space."
        ) from error
    return replay.runtime.stats


def _stage(replay: Replay, staging: Path) -> None:
    for name in TABLES:
        (staging / name).mkdir()
    writer = ResultWriter(lambda name, number: staging / name / f"part-{number:06}.parquet")
    try:
        with closing(iter(replay)) as results:
            for result in results:
                writer.add(result)
        writer.close()
    finally:
        writer.abandon()
    (staging / STATS).write_text(stats_json(replay.runtime.stats))
