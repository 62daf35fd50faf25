"""The staging folder, where tasks leave output and state.

Every attempt at a task writes under names of its own. The driver publishes only the files that are named in the
answers that it has read, so a task that dies or runs twice leaves nothing in the output.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyarrow as pa

from engine._errors import JobError, StateError
from engine._write.tables import ResultWriter, staged_path


@dataclass(frozen=True)
class Staging:
    folder: Path
    """Every node sees it at this absolute path."""

    def check(self) -> None:
        if not self.folder.is_dir():
            raise JobError(
                f"A node of the Ray cluster does not see {self.folder.parent}. "
                "Write to a shared file system that every node mounts at the same path."
            )

    @contextmanager
    def writer(self) -> Iterator[ResultWriter]:
        self.check()
        writer = ResultWriter(self.folder)
        try:
            yield writer
        except OSError as error:
            raise StateError(
                f"A node of the Ray cluster cannot use {self.folder}: {error}. Check permissions and the free space."
            ) from error
        finally:
            writer.abandon()

    def save(self, dumps: Mapping[str, Iterable[pa.RecordBatch]]) -> dict[str, Path]:
        """A file for each section that has rows."""
        files = {}
        for section, states in dumps.items():
            filled = (state for state in states if state.num_rows)
            if (first := next(filled, None)) is not None:
                files[section] = staged_path(self.folder)
                with pa.OSFile(str(files[section]), "wb") as file, pa.ipc.new_file(file, first.schema) as writer:
                    for state in chain([first], filled):
                        writer.write_batch(state)
        return files


def saved_batches(path: Path) -> list[pa.RecordBatch]:
    """They stay on disk until they are read."""
    with pa.memory_map(str(path)) as file:
        reader = pa.ipc.open_file(file)
        return [reader.get_batch(number) for number in range(reader.num_record_batches)]
