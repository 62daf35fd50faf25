"""These are the systems to which `write(..., to=...)` delivers results."""

from engine._sinks.delta import Delta
from engine._sinks.iceberg import Iceberg
from engine._sinks.kafka import KafkaTopic
from engine._sinks.parquet import Parquet
from engine._sinks.postgres import Postgres
from engine._write.sink import Layout, Sink

__all__ = ["Delta", "Iceberg", "KafkaTopic", "Layout", "Parquet", "Postgres", "Sink"]
