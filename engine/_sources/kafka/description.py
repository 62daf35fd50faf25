"""The public description of a topic to read."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeAlias
from urllib.parse import unquote

import pyarrow as pa

from engine._errors import JobError, suggest
from engine._sources.description import parse_column_types
from engine._spec import redaction
from engine._spec.attributes import set_attributes
from engine._spec.quantities import Instant, InstantLike, parse_instant, show

FORMATS = ("json", "avro", "protobuf")
REGISTRY = "schema.registry."
Bound: TypeAlias = str | Instant | Mapping[int, int]
"""A start or an end is a keyword, a time, or offsets by partition."""
_USER_INFO = "basic.auth.user.info"
_NEXT_URL = re.compile(r",\s*(?=https?://)")
_REGISTRY_URL = re.compile(r"\A([a-z]+://)?(?:(.*)@)?(.*)", re.DOTALL)
_SECRET = re.compile(r"password|secret|token|jaas|user\.info|credentials$|\.pem$|\.key$|ssl_key|oauthbearer\.config")


@dataclass(frozen=True, init=False)
class Kafka:
    """This is a Kafka topic to read. It needs the extra `kafka`.

    Rows gain `_partition`, `_offset`, `_timestamp` and `_key`, which hide any fields of those names. `_key` is binary
    unless `column_types` makes it `"string"`. Late and rejected rows keep `_partition` and `_offset`.

    Only committed messages are read, and a tombstone counts as `filtered`. A message that cannot be read is a bad row,
    under the job's `on_invalid`. If it seems to be in another format, its reason names that format.

    Args:
        servers: One `host:port`, or a list of them.
        topic: The topic's name.
        format: `"json"`, the default; or `"avro"` or `"protobuf"`, which need `schema.registry.url` in `config`.
        start: `"earliest"`, the default; `"latest"`; an instant; or offsets by partition, as `{0: 17}` or
            `"0=17,1=40"`. A partition that is left out starts at its earliest offset. Once a run has a checkpoint, the
            checkpoint's offsets hold. An instant is compared with each message's own timestamp, and is in UTC if it has
            no zone.
        end: `"now"`, the default; an instant; or offsets by partition. All are exclusive. None follows the topic for
            ever.
        config: librdkafka's settings, such as those of TLS and SASL, and those of the schema registry.
        decode: Your own function from an Arrow binary array of messages to a table with a row for each. It replaces
            `format`. A message on which it raises is a bad row.
        column_types: A dict from columns to Arrow types, as in `Files`.
    """

    servers: str
    topic: str
    format: str
    start: Bound
    end: Bound | None
    config: Mapping[str, Any] = field(repr=False, hash=False)
    decode: Callable[[Any], Any] | None
    column_types: tuple[tuple[str, pa.DataType], ...]

    def __init__(
        self,
        servers: str | Iterable[str],
        topic: str,
        format: str = "json",
        start: InstantLike | Mapping[int, int] = "earliest",
        end: InstantLike | Mapping[int, int] | None = "now",
        config: Mapping[str, Any] | None = None,
        decode: Callable[[Any], Any] | None = None,
        column_types: Mapping[str, pa.DataType | str] | None = None,
    ) -> None:
        listed = ",".join(map(str, servers)) if isinstance(servers, list | tuple) else servers
        if not isinstance(listed, str) or not listed.strip() or "@" in listed:
            raise JobError("servers is host:port, such as 'localhost:9092'. A user and a password go in config.")
        if not isinstance(topic, str) or not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
            raise JobError(f"A topic's name has up to 249 letters, digits, dots, _ and -, unlike {show(topic)}.")
        if (kind := str(format).lower().removesuffix("l")) not in FORMATS:
            raise JobError(f"The format {show(format)} is unknown for a topic. {suggest(kind, FORMATS)}")
        if config is not None and not (isinstance(config, Mapping) and all(isinstance(key, str) for key in config)):
            raise JobError("config maps librdkafka's settings to their values, as in {'security.protocol': 'ssl'}.")
        if decode is not None and (not callable(decode) or kind != "json"):
            raise JobError("decode is a function from an Arrow binary array to a table, and replaces format.")
        if kind != "json" and f"{REGISTRY}url" not in (config or {}):
            raise JobError(f"{kind.title()} needs a schema registry. Set {REGISTRY}url in config (--kafka-config).")
        set_attributes(
            self,
            servers=listed,
            topic=topic,
            format=kind,
            start=_bound(start, "start", ("earliest", "latest")),
            end=None if end is None else _bound(end, "end", ("now",)),
            config=dict(config or {}),
            decode=decode,
            column_types=parse_column_types(column_types),
        )

    @property
    def uses_registry(self) -> bool:
        """Whether the messages' schemas are looked up in a schema registry."""
        return self.decode is None and f"{REGISTRY}url" in self.config


def _bound(given: object, name: str, words: tuple[str, ...]) -> Bound:
    if isinstance(given, str) and given.lower() in words:
        return given.lower()
    if not isinstance(given, Mapping):
        try:
            return parse_instant(given, name)
        except JobError as error:
            raise JobError(
                f"{error} It may also be {' or '.join(map(repr, words))}, or offsets by partition."
            ) from None
    if not all(isinstance(each, Integral) and 0 <= int(each) < 2**63 for pair in given.items() for each in pair):
        raise JobError(f"{name} maps partitions to offsets, both whole numbers from 0 up, unlike {show(given)}.")
    return {int(partition): int(offset) for partition, offset in given.items()}


def registry_settings(kafka: Kafka) -> dict[str, Any]:
    """Return the registry client's settings. Credentials move out of the URL, which the HTTP library logs."""
    own = {key.removeprefix(REGISTRY): value for key, value in kafka.config.items() if key.startswith(REGISTRY)}
    if _USER_INFO in kafka.config:
        own[_USER_INFO] = kafka.config[_USER_INFO]
    own = {key: int(value) if str(value).isdecimal() else value for key, value in own.items()}
    own.pop("basic.auth.credentials.source", None)
    own.pop("subject", None)
    if isinstance(own["url"], str) and "@" in own["url"] and _USER_INFO not in own:
        urls = [_REGISTRY_URL.split(each.strip())[1:4] for each in _NEXT_URL.split(own["url"])]
        user, _, password = next(credentials for _, credentials, _ in urls if credentials is not None).partition(":")
        own[_USER_INFO] = f"{unquote(user)}:{unquote(password)}"
        own["url"] = ",".join((scheme or "") + place for scheme, _, place in urls)
    return own


def without_secrets(text: object, kafka: Kafka) -> str:
    """Masks the secrets of the topic's settings in a library's message, which may quote them."""
    settings = {key: str(value) for key, value in kafka.config.items()}
    urls = [value for key, value in settings.items() if key.endswith(("url", "proxy"))]
    addresses = [address for listed in urls for address in _NEXT_URL.split(listed)]
    secrets = [value for key, value in settings.items() if _SECRET.search(key)]
    secrets += [value.partition(":")[2] for key, value in settings.items() if key.endswith("user.info")]
    return redaction.without_secrets(text, addresses, secrets).rstrip(".")
