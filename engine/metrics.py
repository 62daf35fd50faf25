"""Prometheus metrics of running streams. It needs the extra `metrics`: pip install '.[metrics]'"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from prometheus_client import Metric, registry

from engine._api.stream import StreamBase, executor_of
from engine._errors import JobError
from engine._lab.prometheus import MOST_PARTITIONS, families
from engine._spec.quantities import parse_count

__all__ = ["Collector"]
AnyStream: TypeAlias = StreamBase[Any, Any]


class Collector(registry.Collector):
    """A collector gives the metrics of streams to a registry of `prometheus_client`. Register one for each registry.

    It does its work only when it is scraped.

    Args:
        streams: The stream of a job, a join or a flow, or a mapping from the values of the label `stream` to streams.
            The mapping is read at each scrape, so streams may come and go.
        max_partitions: The most partitions of a stream whose watermarks are shown, the lowest active ones first. The
            default is 100.
    """

    def __init__(self, streams: AnyStream | Mapping[str, AnyStream], *, max_partitions: int = MOST_PARTITIONS) -> None:
        self._streams = streams if isinstance(streams, Mapping) else {"default": streams}
        self._most = 0 if max_partitions == 0 else parse_count(max_partitions, "max_partitions", 10**6)
        for stream in self._streams.values():
            if not isinstance(stream, StreamBase):
                raise JobError(f"A Collector takes the streams that start() gives, not a {type(stream).__name__}.")

    def collect(self) -> Iterator[Metric]:
        """Return the metrics as they are now. The registry calls this."""
        return families({str(name): executor_of(stream) for name, stream in dict(self._streams).items()}, self._most)
