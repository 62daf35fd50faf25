import pytest

from tests.sources.tables.lakes import Delta, Iceberg, Nightly


@pytest.fixture(params=[Delta, Iceberg])
def make_lake(request, tmp_path):
    made = []

    def make(*partition_by):
        made.append(request.param(tmp_path, partition_by))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def lake(make_lake):
    return make_lake()


@pytest.fixture
def nightly(tmp_path):
    return Nightly(tmp_path)
