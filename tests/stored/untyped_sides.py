"""Streams of joins that a release stored while one side had shown no types.

Record with `python -m tests.stored.untyped_sides tests/stored/v2/untyped_sides` on that release.
"NAME SIDE.snapshot" is a stream that has had rows of that side alone.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from engine import Join, Side

_SIDE = Side(time="ts", time_unit="s", key="k", watermark="bounded(2s)")
_JOIN = Join(_SIDE, _SIDE, "interval(0s, 3s)", how="full")
JOINS = {"joined": _JOIN, "windows": _JOIN.then(window="tumbling(10s)", aggregates={"n": "count()", "k": "last(k)"})}
ROWS = [{"ts": 2 * number, "k": number % 3} for number in range(12)]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, join in JOINS.items():
            for side in ("left", "right"):
                stream = join.start()
                stream.push(**{side: ROWS})
                Path(folder, f"{name} {side}.snapshot").write_bytes(stream.snapshot())
        shutil.make_archive(sys.argv[1], "xztar", folder, owner="root", group="root")
