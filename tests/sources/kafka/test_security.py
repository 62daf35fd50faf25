"""TLS and SASL, on the real broker."""

from contextlib import closing

import pytest
import trustme

from engine import InputError, Job, Kafka
from engine._sources.kafka import inspecting
from tests.brokers import Topic, events

JOB = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()")


@pytest.fixture(scope="module")
def name(own_broker):
    with closing(Topic(1, broker=own_broker)) as topic:
        topic.send(events(0, 1))
        yield topic.name


@pytest.mark.parametrize("listener", ["tls", "scram"])
def test_a_client_that_is_known_reads(own_broker, name, listener):
    servers, config = getattr(own_broker, listener)
    assert JOB.run(Kafka(servers, name, config=config)).stats.rows == 1


@pytest.mark.parametrize(
    ("listener", "change", "cause"),
    [
        ("scram", {"sasl.password": "hush-wrong"}, "[Aa]uthentication"),
        ("scram", {"ssl.ca.pem": trustme.CA().cert_pem.bytes().decode(), "ssl.ca.location": None}, "certificate"),
        ("tls", {"ssl.certificate.location": None, "ssl.key.location": None}, "certificate"),
    ],
    ids=["wrong password", "unknown authority", "no certificate"],
)
def test_a_client_that_is_refused_is_told_why(own_broker, name, listener, change, cause, monkeypatch, capfd):
    monkeypatch.setattr(inspecting, "PATIENCE", 3)
    servers, config = getattr(own_broker, listener)
    config = {key: value for key, value in (config | change).items() if value is not None}
    with pytest.raises(InputError, match=cause) as caught:
        JOB.run(Kafka(servers, name, config=config))
    assert "hush" not in str(caught.value) + "".join(capfd.readouterr())
