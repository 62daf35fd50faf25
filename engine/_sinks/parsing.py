"""Parses the option `to`, and the text forms of sinks."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from engine._errors import JobError
from engine._sinks.delta import Delta
from engine._sinks.iceberg import Iceberg
from engine._sinks.kafka import KafkaTopic
from engine._sinks.parquet import Parquet
from engine._sinks.postgres import Postgres
from engine._write.sink import Sink

SinksLike: TypeAlias = Sink | str | Mapping[str, Sink | str]
_FORMS = (
    "parquet:PATH, s3://BUCKET/PATH, delta:PATH, iceberg:[CATALOG:]NAMESPACE.TABLE, kafka://HOST:PORT/TOPIC "
    "or postgresql://USER@HOST/DATABASE?table=NAME"
)
_TABLE_OPTION = re.compile(r"(?<=[?&])table=([^&@]*)(&|$)")


def parse_sinks(to: object, output_name: str) -> dict[str, Sink]:
    """Return the sink of each table that has one. A sink with no table's name is for the results."""
    given = to if isinstance(to, Mapping) else {} if to is None else {output_name: to}
    return {str(table): parse_sink(sink) for table, sink in given.items()}


def parse_sink(given: object, kafka_config: Mapping[str, Any] | None = None) -> Sink:
    """Return a sink, given itself or its text. No error quotes the text, which may hold a password."""
    if isinstance(given, Sink):
        return given
    if not isinstance(given, str):
        raise JobError(f"to takes a sink from engine.sinks or its text, and not a {type(given).__name__}.")
    kind, _, rest = given.partition(":")
    match kind.lower():
        case "parquet" | "delta" if re.match("//[^/]", rest):
            raise JobError(f"Write {kind}:PATH with no //, which would make a relative path start at the root.")
        case "parquet":
            return Parquet(rest)
        case "delta":
            return Delta(rest)
        case "iceberg":
            catalog, _, name = rest.rpartition(":")
            if "/" not in rest:
                return Iceberg(name, catalog or None)
        case "kafka":
            if match := re.fullmatch(r"//([^/@?]+)/([^/@?]+)/?", rest):
                return KafkaTopic(match[1], match[2], kafka_config)
        case "postgres" | "postgresql":
            if rest.startswith("//") and (match := _TABLE_OPTION.search(given)):
                return Postgres((given[: match.start()] + given[match.end() :]).rstrip("?&"), unquote(match[1]))
        case "s3" | "gs" | "gcs" | "abfs" | "abfss" | "hdfs" | "viewfs" | "file":
            if rest.startswith("//"):
                return Parquet(given)
    raise JobError(f"A sink (to, --to) is written as {_FORMS}.")
