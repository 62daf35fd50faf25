"""What a node tells the executor of the memory that a message is about to take."""

import pyarrow as pa

from engine._graph.contract import KeyedRows
from engine._run.counts import Size
from engine._run.steps import Moment, Steps


class Forecast:
    """Estimates how one node's state grows. This default suits a node that keeps a small entry for each row.

    An estimate that is too high moves state to disk early, and one that is too low breaks the memory bound.
    """

    depends_on_state = False
    """Whether a message can multiply the state, so that `growth` needs a `size` that includes every earlier one."""

    def __init__(self, row_bytes: int = 96) -> None:
        self.row_bytes = row_bytes
        """The bytes that each row adds, apart from its own values, which a batch bounds."""

    def note_rows(self, rows: KeyedRows) -> None:
        """See rows before `growth` is asked about them."""

    def note_state(self, table: str, rows: pa.RecordBatch) -> None:
        """See state that is being loaded."""

    def growth(self, size: Size, before: Moment, rows: int, steps: Steps) -> int:
        """Return the most bytes that so many rows, with these steps among them, add at any moment."""
        return rows * self.row_bytes
