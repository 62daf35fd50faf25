"""Prometheus metrics of running streams. It needs the extra `metrics`: pip install '.[metrics]'"""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric, registry

from engine._api.stream import Stream, runtime_of
from engine._errors import JobError
from engine._lab.prometheus import MOST_PARTITIONS, families
from engine._run.results import Stats
from engine._spec.quantities import parse_count

__all__ = ["Collector"]


class Collector(registry.Collector):
    """Register it with a registry of `prometheus_client`. It does its work when scraped, and adds none to `push`.

    `streams` is one stream, or a mapping from the values of the label `stream` to streams. The mapping is read
    at each scrape, so streams may come and go. Of each stream, at most `max_partitions` partitions are shown.
    """

    def __init__(self, streams: Stream | Mapping[str, Stream], *, max_partitions: int = MOST_PARTITIONS) -> None:
        self._streams = streams if isinstance(streams, Mapping) else {"default": streams}
        self._most = 0 if max_partitions == 0 else parse_count(max_partitions, "max_partitions", 10**6)
        for stream in self._streams.values():
            if not isinstance(stream, Stream):
                raise JobError(f"A Collector takes streams, as job.start() gives, not a {type(stream).__name__}.")

    def collect(self) -> Iterator[Metric]:
        runtimes = {str(name): runtime_of(stream) or Stats() for name, stream in dict(self._streams).items()}
        return families(runtimes, self._most)
