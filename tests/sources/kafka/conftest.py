from contextlib import closing

import pytest

from tests.brokers import Topic
from tests.registries import running_registry


@pytest.fixture
def mock_topic():
    with closing(Topic()) as made:
        yield made


@pytest.fixture
def real_topic(broker):
    with closing(Topic(broker=broker)) as made:
        yield made


@pytest.fixture(params=["mock", pytest.param("real", marks=pytest.mark.kafka)])
def topic(request):
    """A topic of three partitions: in the mock cluster under `make test`, and in Kafka under `make test-kafka`."""
    return request.getfixturevalue(f"{request.param}_topic")


@pytest.fixture
def folders(tmp_path):
    return {"out": tmp_path / "out", "checkpoint": tmp_path / "saved"}


@pytest.fixture
def registry():
    with running_registry() as made:
        yield made
