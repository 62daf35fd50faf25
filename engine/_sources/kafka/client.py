"""What the consumer and the admin client share: their settings, and the translation of their errors."""

import logging
from collections.abc import Mapping
from typing import Any

from engine._errors import InputError, JobError
from engine._sources.kafka.description import REGISTRY, Kafka, without_secrets

_DEFAULTS = {"client.id": "floodmark", "reconnect.backoff.max.ms": 2000}
MISSING = {"UNKNOWN_TOPIC_OR_PART", "_UNKNOWN_TOPIC", "_UNKNOWN_PARTITION", "UNKNOWN_TOPIC_ID"}
_TRANSIENT = {
    *("_TRANSPORT", "_ALL_BROKERS_DOWN", "_RESOLVE", "_TIMED_OUT", "_TIMED_OUT_QUEUE", "_WAIT_COORD", "_WAIT_CACHE"),
    *("LEADER_NOT_AVAILABLE", "NOT_LEADER_FOR_PARTITION", "REQUEST_TIMED_OUT", "BROKER_NOT_AVAILABLE"),
    *("REPLICA_NOT_AVAILABLE", "OFFSET_NOT_AVAILABLE", "FENCED_LEADER_EPOCH", "UNKNOWN_LEADER_EPOCH"),
    *("NETWORK_EXCEPTION", "KAFKA_STORAGE_ERROR", "_DESTROY_BROKER", "_SSL", "_AUTHENTICATION"),
}
"""A broker that stops during a handshake or a login causes the last two, just as a wrong setting does."""
_SILENT = logging.Logger("librdkafka", logging.CRITICAL + 1)
"""librdkafka's log is discarded, since its lines may quote secret settings."""


class Unreachable(Exception):
    """The brokers do not answer now, but may answer later."""


class TopicMissing(Exception):
    """A broker does not know the topic or one of its partitions, which may only mean that its metadata lags."""


def library() -> Any:
    try:
        import confluent_kafka
        import confluent_kafka.admin
    except ImportError:
        raise JobError("Kafka needs confluent-kafka. In the project's folder, run: pip install '.[kafka]'") from None
    return confluent_kafka


class Client:
    """The base of the classes that wrap one of confluent-kafka's clients for one topic."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka, self._library = kafka, library()
        self._connection_errors = list[Any]()
        """librdkafka appends to this list whenever the wrapped client is polled."""

    def _connect(self, kind: Any, defaults: Mapping[str, Any], fixed: Mapping[str, Any]) -> Any:
        """Make a client of this class. The user's settings override `defaults`, and `fixed` overrides those."""
        kafka = self._kafka
        own = {key: value for key, value in kafka.config.items() if not key.startswith((REGISTRY, "basic.auth."))}
        hooks = {"bootstrap.servers": kafka.servers, "error_cb": self._connection_errors.append, "logger": _SILENT}
        try:
            return kind({**_DEFAULTS, **defaults, **own, **fixed, **hooks, "allow.auto.create.topics": False})
        except (self._library.KafkaException, TypeError, ValueError) as error:
            raise JobError(f"The settings for Kafka are wrong: {self._text(error)}.") from None

    def _text(self, error: Any) -> str:
        cause = error.args[0] if isinstance(error, self._library.KafkaException) else error
        return without_secrets(cause.str() if hasattr(cause, "str") else cause, self._kafka)

    def _failure(self, error: Any) -> Exception:
        topic = self._kafka.topic
        if error.name() in MISSING:
            return TopicMissing(f"The topic {topic!r} does not exist at {self._kafka.servers}. Check its name.")
        if error.name() in _TRANSIENT or error.retriable():
            return Unreachable(self._text(error))
        return InputError(f"The topic {topic!r} cannot be read: {self._text(error)}. Check config (--kafka-config).")
