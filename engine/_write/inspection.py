"""Reads a checkpoint without its job, and without taking its lock."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.rows import empty_batch
from engine._errors import FloodmarkError, JobError, StateError
from engine._exec.shard import Shard
from engine._graph.node import Read
from engine._graph.query import RunState
from engine._graph.segment import Segment
from engine._graph.tables import TableRows, rows_of_tables
from engine._kernels.windows.operator import Role
from engine._lowering.job import JobQuery
from engine._migrations.snapshots import open_snapshot
from engine._operators.results import Formulas, Narrowing
from engine._operators.windows_node import WindowsNode
from engine._plan.timing import END
from engine._run.steps import step_to
from engine._snapshot.checks import checked, reading_snapshot
from engine._snapshot.pages import GROUPS_IN_RANGE, Pages
from engine._snapshot.state import read_snapshot
from engine._spec.changes import kind_of, value_of
from engine._spec.formulas import parse_aggregate
from engine._spec.options import Options
from engine._write.manifest import Manifest
from engine._write.store import MANIFEST, CheckpointFolder


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        if not (folder / MANIFEST).is_file():
            raise StateError(f"{folder} holds no checkpoint. Name the folder that was given as --checkpoint.")
        self._store = CheckpointFolder(folder)
        self.manifest = self._store.read_manifest()

    @property
    def state_bytes(self) -> int:
        """The bytes of the state on disk."""
        return sum((self._store.path / name).stat().st_size for name in self.manifest.files)

    def calls(self) -> dict[int, Manifest]:
        """Return the calls that the checkpoint can go back to."""
        return {call: self._store.manifest_of_call(self.manifest, call) for call in self.manifest.calls_kept}

    def open_windows(self) -> Iterator[pa.Table]:
        """Yield the open windows with their values or, if the job cannot be built from its texts, their row counts."""
        if (kind := kind_of(self.manifest.job)) != "job":
            raise JobError(f"--windows shows the windows of a job, and this checkpoint is of a {kind}. Remove it.")
        saved = self._store.read_state(self.manifest)
        try:
            state = read_snapshot(JobQuery(_job_of(self.manifest.job)), *saved, upgrade=True)
        except FloodmarkError:
            return _as_stored(*saved)
        return _with_values(state)


def _job_of(texts: dict[str, str]) -> Options:
    """Build the job, without what only Python could build and what no window's value depends on."""
    options: dict[str, Any] = {name: value_of(text) for name, text in texts.items()}
    aggregates = {}
    for name, text in options["aggregates"].items():
        with suppress(JobError):
            aggregates[name] = parse_aggregate(text)
    unused = dict.fromkeys(("watermark", "where", "having", "rank", "known_partitions", "valid_range"))
    options.update(unused, aggregates=aggregates)
    return Options(**options)


def _with_values(state: RunState) -> Iterator[pa.Table]:
    """Fire the saved windows a range of key groups at a time, as they may not all fit in memory."""
    ((log,), windows) = state.logs, state.graph.owners["windows"]
    plan, node = log.plan, WindowsNode(Read(0, windows.edge()), [log.plan], "windows")
    segment = Segment([node, formulas := Formulas(node, plan), Narrowing(formulas, plan)])
    shown = plan.outputs.of_aggregates.names[: len(plan.job.key) + 2 + len(plan.job.aggregates)]
    yield plan.outputs.of_aggregates.empty_table().select(shown)

    def range_of(saved: TableRows) -> int:
        return int(segment.key_groups("windows", saved[1][:1])[0]) // GROUPS_IN_RANGE

    for _, saved in groupby(rows_of_tables(state.tables, ["windows"]), range_of):
        shard = Shard(segment, [log.reached])
        with reading_snapshot():
            shard.load(saved)
        for output in shard.outputs(0, None, step_to(END, log.time.clock)):
            if (fired := output.rows) is not None:
                yield (fired.filter(pc.field("_diff") > 0) if plan.job.emit == "changelog" else fired).select(shown)


def _as_stored(data: bytes, pages: Pages) -> Iterator[pa.Table]:
    """Yield the stored windows with their row counts. Overlapping windows are shown as their panes."""
    with reading_snapshot():
        header, sections = open_snapshot(data, pages)
        schema, batches, _ = sections["windows"]
        keys, time = value_of(header["job"]["key"]), pa.timestamp(header["tick"], header["times"]["time"]["zone"])
    for batch in chain([empty_batch(schema)], batches):
        state = checked(schema, schema.names, batch)
        state = state.filter(pc.not_equal(state["role"], pa.scalar(int(Role.REPLACED))))
        columns = [*map(_as_text, state.columns[: len(keys)]), state["start"].view(time), state["end"].view(time)]
        yield pa.table([*columns, state["rows"]], [*keys, "window_start", "window_end", "rows"])


def _as_text(key: Any) -> Any:
    """Decode a key column that was saved as bytes, if it is valid text."""
    with suppress(pa.ArrowInvalid):
        return key.cast(pa.large_string()) if pa.types.is_large_binary(key.type) else key
    return key
