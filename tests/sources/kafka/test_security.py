"""TLS and SASL, on the real broker."""

import pytest
from confluent_kafka import Producer

from engine import Job, Kafka

JOB = Job(time="ts", time_unit="s", window="tumbling(10s)", watermark="monotonic()")


@pytest.mark.parametrize("listener", ["tls", "scram"])
def test_a_client_that_is_known_reads(own_broker, listener):
    name, producer = own_broker.create_topic(), Producer({"bootstrap.servers": own_broker.servers})
    producer.produce(name, '{"ts": 1}')
    assert producer.flush(30) == 0
    servers, config = getattr(own_broker, listener)
    assert JOB.run(Kafka(servers, name, config=config)).stats.rows == 1
