"""Apache Kafka itself, in KRaft mode on loopback. It needs Java 17 or later, and Maven to fetch its jars once.

A test that asks for the fixture `broker` or `own_broker` gets the marker `kafka`, which `make test` leaves out and
`make test-kafka` selects. `python -m tests.kafka_broker` keeps a broker running, and prints the FLOODMARK_KAFKA that
makes the tests use it.
"""
