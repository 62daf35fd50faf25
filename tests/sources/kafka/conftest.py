from contextlib import closing

import pytest

from tests.brokers import Topic


@pytest.fixture
def topic():
    with closing(Topic()) as made:
        yield made
