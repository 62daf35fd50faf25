"""The pytest plugin that gives tests a broker."""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that are marked `long`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and not config.getoption("long"):
            item.add_marker(pytest.mark.skip(reason="it takes minutes; --long runs it"))
        if {"broker", "own_broker"} & set(item.fixturenames):
            item.add_marker(pytest.mark.kafka)


@pytest.fixture(scope="session")
def own_broker():
    """A `Cluster` of one broker that the tests start. A test that stops the broker must start it again."""
    from tests.kafka_broker.cluster import running_cluster

    with running_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def broker(request):
    """The `Brokers` that FLOODMARK_KAFKA names as host:port, or else `own_broker`."""
    from tests.kafka_broker.cluster import Brokers

    servers = os.environ.get("FLOODMARK_KAFKA")
    return Brokers(servers) if servers else request.getfixturevalue("own_broker")
