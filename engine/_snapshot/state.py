"""From a running job to a snapshot, and back."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, Self, TypeAlias

import numpy as np
import pyarrow as pa

from engine import _core
from engine._errors import FloodmarkError, StateError
from engine._plan.plan import Plan
from engine._plan.timing import time_columns
from engine._run.resources import Resources
from engine._run.runtime import Runtime
from engine._run.shard import keys_of
from engine._snapshot.checks import check_batch, check_same_job, integers, typed
from engine._snapshot.container import Section, damaged, pack, unpack
from engine._snapshot.partitions import load_partitions, save_partitions
from engine._spec.options import Options, describe
from engine._spec.quantities import Instant
from engine._times import TimeReader
from engine._times.ticks import DIGITS

Move: TypeAlias = tuple[str, Instant]
"""A call of `advance`: "clock" or "watermark", and the time."""

_SCAN_COUNTS = ("rows", "rejected", "filtered", "ignored_marks")
_SHARD_COUNTS = ("late", "unassigned", "partly_late")
_KEY_GROUP = pa.field("key_group", pa.uint16())
_MOST_NANOS = 2**63 * 10**9


@dataclass
class Capture:
    """A copy of the state, which any thread can write out while the run goes on."""

    header: dict[str, Any]
    plan: Plan | None = None
    partitions: pa.RecordBatch | None = None
    dump_schema: pa.Schema | None = None
    dumps: Iterable[pa.RecordBatch] = ()

    @classmethod
    def of(
        cls, runtime: Runtime, dumps: Iterable[pa.RecordBatch] | None = None, counts: Mapping[str, int] | None = None
    ) -> Self:
        """Every scanned batch must have been collected.

        Where the shards live elsewhere, give their `dumps` in order, and `counts` of late, unassigned, partly_late
        and emitted.
        """
        plan = runtime.plan
        time, partitions = save_partitions(runtime.timekeeper, plan)
        readers = {role: reader.to_json() for role, reader in plan.timing.readers.items()}
        names = (*_SCAN_COUNTS, *_SHARD_COUNTS, "emitted")
        header = {
            "job": describe(plan.job),
            "from_files": plan.from_files,
            "times": {role: {key: each[key] for key in ("unit", "zone", "instants")} for role, each in readers.items()},
            "tick": plan.timing.unit,
            "time": time,
            "counts": {name: getattr(runtime.stats, name) for name in names} | runtime.counts | dict(counts or {}),
        }
        dumps = [shard.dump() for shard in runtime.shards] if dumps is None else dumps
        return cls(header, plan, partitions, runtime.new_shard().dump().schema, dumps)

    @classmethod
    def before_types(cls, job: Options, moves: Sequence[Move]) -> Self:
        return cls({"job": describe(job), "moves": [[name, at.nanos, at.zoned] for name, at in moves]})

    def _sections(self) -> Iterator[Section]:
        if self.plan is None or self.partitions is None or self.dump_schema is None:
            return
        yield Section(self.plan.schema.remove_metadata(), [])
        yield Section(self.partitions.schema, [self.partitions])
        batches = (_by_key_group(dump, self.plan) for dump in self.dumps if dump.num_rows)
        yield Section(self.dump_schema.append(_KEY_GROUP), batches)

    def write(self, file: BinaryIO) -> None:
        pack(file, self.header, self._sections())

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        self.write(file)
        return file.getvalue()


def _by_key_group(dump: pa.RecordBatch, plan: Plan) -> pa.RecordBatch:
    """The sort is stable, because a key's rows must be loaded in the order in which they were dumped."""
    groups = _core.key_groups(keys_of(dump, plan))
    return dump.append_column(_KEY_GROUP, pa.array(groups)).take(np.argsort(groups, kind="stable"))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except StateError:
        raise
    except MemoryError:
        raise StateError(
            "The snapshot does not fit in memory, or is damaged. Restore it on a larger machine."
        ) from None
    except (FloodmarkError, ValueError) as error:
        raise damaged(error) from error
    except Exception as error:
        raise damaged(f"{type(error).__name__}: {error}") from error


class Snapshot:
    """Saved state that has been checked against a job. `plan` is None for a stream that had seen no types."""

    def __init__(self, job: Options, data: bytes) -> None:
        self.plan: Plan | None = None
        self.moves: list[Move] = []
        with _reading():
            self._header, sections = unpack(data)
            check_same_job(job, typed(self._header["job"], dict, "the job"), "snapshot")
            if not sections:
                self.moves = [_move(*each) for each in self._header["moves"]]
                return
            (schema, _), (_, (self._partitions,)), (_, self._windows) = sections
            self.plan = _plan(job, schema, self._header)
            self.counts = integers(self._header["counts"], (*_SCAN_COUNTS, *_SHARD_COUNTS, "emitted"))
            if sum(self.counts[name] for name in ("rejected", "filtered", "late", "unassigned")) > self.counts["rows"]:
                raise ValueError("its counts of rows do not add up")

    def restore(self, resources: Resources) -> Runtime:
        runtime = self.restore_time(resources)
        dumps = self.dumps(runtime)
        with _reading():
            runtime.split_for(sum(map(len, dumps)))
            runtime.load(dumps)
            for name in _SHARD_COUNTS:
                setattr(runtime.shards[0].operator, name, self.counts[name])
            runtime.refresh()
        return runtime

    def restore_time(self, resources: Resources) -> Runtime:
        """A runtime with the watermark, the partitions and the scan's counts, and one shard with no windows."""
        assert self.plan is not None
        with _reading():
            runtime = Runtime(self.plan, resources)
            load_partitions(runtime.timekeeper, self.plan, self._header["time"], self._partitions)
            runtime.counts.update({name: self.counts[name] for name in _SCAN_COUNTS})
            runtime.emitted = self.counts["emitted"]
            runtime.shards = [runtime.new_shard()]
        return runtime

    def dumps(self, runtime: Runtime) -> list[pa.RecordBatch]:
        """The windows, as `Shard.load` takes them."""
        with _reading():
            schema = runtime.new_shard().dump().schema
            for batch in self._windows:
                check_batch(batch, schema.append(_KEY_GROUP), schema.names[: len(runtime.plan.keys)])
            return [batch.drop_columns(_KEY_GROUP.name) for batch in self._windows]


def _move(name: object, nanos: object, zoned: object) -> Move:
    at = Instant(typed(nanos, int, "a time"), typed(zoned, bool, "a time's zone"))
    if name not in ("clock", "watermark") or abs(at.nanos) > _MOST_NANOS:
        raise ValueError("a move of time is not valid")
    return str(name), at


def _plan(job: Options, schema: pa.Schema, header: Any) -> Plan:
    settings = {option: getattr(job, option) for option in ("time_unit", "time_format", "time_zone")}
    readers = {}
    for role, name in time_columns(job).items():
        saved = header["times"][role]
        if saved["unit"] not in DIGITS:
            raise ValueError("a unit of time is unknown")
        readers[role] = TimeReader.from_json({**saved, **settings, "name": name})
    plan = Plan(job, schema, from_files=typed(header["from_files"], bool, "from_files"), readers=readers)
    if plan.timing.unit != header["tick"]:
        raise ValueError("its times are not in the job's unit")
    return plan
