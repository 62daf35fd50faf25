"""Property tests are seeded and quick. `--hypothesis-profile=thorough` searches afresh, and far longer."""

import signal

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.browser"]
pytest.register_assert_rewrite("tests.compare", "tests.doctoring")

settings.register_profile(
    "quick", max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=2000, derandomize=False)
settings.load_profile("quick")


def pytest_configure():
    """A shell starts its background jobs with SIGINT ignored, and the tests' own processes would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
