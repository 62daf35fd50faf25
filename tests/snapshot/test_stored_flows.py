"""The flows that a release stored open in every later one. See `stored/record.py`."""

import pickle

import pyarrow as pa
import pytest

from tests.flows.logs import counted
from tests.stored import VERSIONS
from tests.stored.flows import FLOWS, stream_of
from tests.stored.jobs import SAVED_AFTER

each_version = pytest.mark.parametrize("stored", VERSIONS[2:], ids=lambda path: path.name)


@each_version
@pytest.mark.parametrize("name", FLOWS)
def test_a_stored_flow_goes_on_as_if_it_had_never_stopped(stored, name):
    flow, log = FLOWS[name], pa.ipc.open_file(stored / "log.arrow").read_all()

    def rest_of(stream):
        return counted(stream.push(dict.fromkeys(flow.logs, log[SAVED_AFTER:])).rows, stream.finish().rows)

    got = rest_of(flow.restore((stored / f"{name}-flow.snapshot").read_bytes()))
    assert got == rest_of(stream_of(name, log))
    assert got


@each_version
def test_a_pickled_flow_is_the_same_flow(stored):
    assert pickle.loads((stored / "flows.pickle").read_bytes()) == FLOWS
