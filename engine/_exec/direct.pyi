from typing import Any, Generic

import pyarrow as pa

from engine._exec.executor import Executor
from engine._graph.query import Outcome
from engine._run.plain import PlainReader, PlainRows

class DirectPath(Generic[Outcome]):
    @property
    def is_current(self) -> bool: ...
    def read(self, batch: pa.RecordBatch) -> PlainRows | None: ...
    def take(self, batch: pa.RecordBatch, read: PlainRows, began: float) -> Outcome: ...

def direct_path(
    executor: Executor[Outcome, Any], schema: pa.Schema, reader: PlainReader
) -> DirectPath[Outcome] | None: ...
