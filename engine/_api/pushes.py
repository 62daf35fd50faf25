"""Turns what `push` was given into prepared batches, without changing any state."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from engine._errors import FloodmarkError, InputError
from engine._plan.plan import Learned, Plan
from engine._plan.widening import TypeCheck
from engine._run.intake import Intake
from engine._run.prepare import Prepared, Preparer
from engine._run.repeats import Courses
from engine._sources.contract import Chunk, Needs
from engine._sources.opening import as_batches
from engine._sources.python_data import chunk_of, is_of_bad_cells


def is_python_data(pushed: object) -> bool:
    """Tell whether these are Python's own lists or dicts, which declare no types."""
    return isinstance(pushed, list | tuple | Mapping)


def pushed_chunks(pushed: object, needs: Needs) -> tuple[pa.Schema, list[Chunk]]:
    """Return the schema of what was pushed, and its chunks that have rows."""
    schema, batches = as_batches(pushed, needs)
    if is_python_data(pushed):
        schema = pa.schema([field for field in schema if not is_of_bad_cells(field.name)])
        return schema, [chunk_of(batch) for batch in batches if batch.num_rows]
    return schema, [Chunk(batch) for batch in batches if batch.num_rows]


class PushReader:
    """Prepares the pushes of one log under one plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._preparer = plan, Preparer(plan)
        self._checks = {to_text: TypeCheck(plan, to_text=to_text) for to_text in (False, True)}

    def prepared(
        self, chunks: Sequence[Chunk], intake: Intake, courses: Courses | None, *, to_text: bool
    ) -> list[Prepared]:
        """Prepare and check every row. After an error, the plan has learned nothing from any of them."""
        plan, parts, rows_ahead = self.plan, list[Prepared](), 0
        self._preparer.courses, learned = courses, None if plan.decided else plan.learned.to_json()
        try:
            for chunk in chunks:
                batch = self._checks[to_text].fitted(chunk.batch)
                parts += self._preparer.prepare(
                    chunk if batch is chunk.batch else Chunk(batch, bad_cells=chunk.bad_cells)
                )
            for part in parts:
                if part.verdict is not None:
                    intake.check(part, rows_ahead)
                rows_ahead += part.chunk.batch.num_rows
            return parts
        except (FloodmarkError, pa.ArrowException) as error:
            if learned is not None:
                plan.timing.readers = Learned.from_json(plan.job, learned).readers
                plan.settle()
            if isinstance(error, FloodmarkError | MemoryError):
                raise
            raise InputError(f"The batch cannot be read: {error}") from error
