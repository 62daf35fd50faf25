"""Fetches schemas from a schema registry. A registry that fails stops the run, and makes no row bad."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from engine._errors import InputError, JobError
from engine._sources.kafka.description import REGISTRY, Kafka, registry_settings, without_secrets
from engine._sources.kafka.formats.framing import schema_name

_NO_SUCH_SCHEMA = 40403


class Registered(NamedTuple):
    format: str
    """The format is named as in `Kafka.format`."""
    text: str
    references: Mapping[str, "Registered"]
    """The schemas that this one refers to, by the names that it uses for them."""


def missing_packages(what: str) -> JobError:
    return JobError(f"{what} needs more packages. In the project's folder, run: pip install '.[kafka]'")


def _is_no_such_schema(error: Exception) -> bool:
    return getattr(error, "error_code", None) == _NO_SUCH_SCHEMA


class Registry:
    def __init__(self, kafka: Kafka) -> None:
        try:
            from confluent_kafka.schema_registry import SchemaRegistryClient
        except ImportError:
            raise missing_packages("A schema registry") from None
        try:
            self._client: Any = SchemaRegistryClient(registry_settings(kafka))
        except (TypeError, ValueError) as error:
            cause = without_secrets(error, kafka)
            raise JobError(f"The settings for the schema registry are wrong: {cause}.") from None
        self._kafka = kafka
        self._subject = str(kafka.config.get(f"{REGISTRY}subject", f"{kafka.topic}-value"))
        self._spelling = "serialized" if kafka.format == "protobuf" else None

    def schema(self, id: bytes) -> Registered | None:
        """Return the schema that a frame names, or None if the registry says that it has none."""

        def fetch() -> Any:
            if id[0]:
                return self._client.get_schema_by_guid(schema_name(id), self._spelling)
            # An id is unique only within a context, which the registry finds from the subject.
            return self._client.get_schema(int.from_bytes(id[1:]), self._subject, self._spelling)

        def is_absent(error: Exception) -> bool:
            # Older registries have no path for a GUID, and most have none for an id above the largest signed one.
            # Their answer is the same as that of a wrong address, from which a request for another id tells it.
            may_lack_path = id[0] or id[1] >= 128
            is_not_found = getattr(error, "http_status_code", None) == 404
            return _is_no_such_schema(error) or bool(may_lack_path and is_not_found and self._answers_for_ids())

        return self._fetched(fetch, is_absent)

    def _answers_for_ids(self) -> bool:
        try:
            self._client.get_schema(1, self._subject, self._spelling)
        except Exception as error:
            return _is_no_such_schema(error)
        return True

    def latest(self) -> Registered | None:
        """Return the subject's latest schema, or None if there is no such subject or this user may not read it."""
        return self._fetched(
            lambda: self._client.get_version(self._subject, "latest", fmt=self._spelling).schema,
            lambda error: getattr(error, "http_status_code", None) in (403, 404),
        )

    def _fetched(self, fetch: Callable[[], Any], is_absent: Callable[[Exception], bool]) -> Registered | None:
        schema = None
        try:
            schema = fetch()
            return self._with_references(schema, {})
        except Exception as error:
            if schema is None and is_absent(error):
                return None
            cause = without_secrets(error, self._kafka)
            raise InputError(f"The schema registry cannot be read: {cause}. Check {REGISTRY}url.") from None

    def _with_references(self, schema: Any, fetched: dict[tuple[str, int], Registered]) -> Registered:
        references = {}
        for each in schema.references or ():
            if (key := (each.subject, each.version)) not in fetched:
                # A schema stays valid when one that it refers to is soft-deleted.
                version = self._client.get_version(*key, deleted=True, fmt=self._spelling)
                fetched[key] = self._with_references(version.schema, fetched)
            references[each.name] = fetched[key]
        return Registered((schema.schema_type or "AVRO").lower(), schema.schema_str, references)
