import pytest

from engine._sources.files.pyarrow_batches import PyarrowBatches


@pytest.fixture
def left_to_pyarrow(monkeypatch):
    """The leaves that pyarrow has been asked to read."""
    leaves, read = set(), PyarrowBatches.read

    def noted(self, asked, *arguments):
        leaves.update(asked)
        return read(self, asked, *arguments)

    monkeypatch.setattr(PyarrowBatches, "read", noted)
    return leaves
