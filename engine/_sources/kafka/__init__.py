"""A Kafka topic as a log. Only `client` touches confluent-kafka's consumer, and it is imported on first use."""
