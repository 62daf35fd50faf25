"""Property tests are seeded and quick, and report a failing example as they found it.

`--hypothesis-profile=shrink` tries the same examples and makes a failing one small, which can take minutes.
`--hypothesis-profile=brief` tries a third as many, for `make test-lowest`.
`--hypothesis-profile=thorough` searches afresh, and 20 times as long.
"""

import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.effort import QUICK_EXAMPLES

pytest_plugins = ["tests.browser", "tests.kafka_broker.fixtures"]
pytest.register_assert_rewrite("tests.compare", "tests.doctoring")

SEEDED = settings(
    max_examples=QUICK_EXAMPLES, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", SEEDED, phases=[Phase.explicit, Phase.generate], report_multiple_bugs=False)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=QUICK_EXAMPLES // 3)
settings.register_profile("shrink", SEEDED)
settings.register_profile("thorough", SEEDED, max_examples=20 * QUICK_EXAMPLES, derandomize=False)
settings.load_profile("quick")


def pytest_configure():
    """A shell starts its background jobs with SIGINT ignored, and the tests' own processes would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One worker more than there are cores keeps them busy while a test waits for a server or the disk."""
    return (os.cpu_count() or 1) + 1


def pytest_collection_finish():
    """The imported modules and the collected tests stay alive, so the garbage collector need not go through them."""
    gc.freeze()
