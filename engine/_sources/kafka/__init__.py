"""A Kafka topic as a log. confluent-kafka and the libraries of each format are imported on first use."""
