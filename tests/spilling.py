"""Set-ups under which the smallest logs spill."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from hypothesis import strategies as st

rooms = st.sampled_from([3000, 1 << 20, 3000, 1 << 20, 1])
"""A bucket is sometimes too large, never, or always. The last is rare, as it splits every bucket down to one group."""


@contextmanager
def spilling(room=1, limit=1):
    """Gives the arguments for a run, which must leave nothing behind."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple("engine._exec.disk.buckets", FIRST_BUCKETS=4, _SPLIT_INTO=16),
        mock.patch("engine._run.scratch.Scratch.LEAST_ROOM", room),
        mock.patch("engine._snapshot.pages.LEAST_BYTES", 1),
    ):
        yield {"memory_limit": limit, "spill": folder}
        assert not list(Path(folder).iterdir())
