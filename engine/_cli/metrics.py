"""The flag `--metrics-port` serves Prometheus metrics while a job runs."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

from engine._cli.flags import Text, flag
from engine._cli.terminal import say
from engine._errors import JobError

_METRICS = "Metrics"


@dataclass(frozen=True)
class MetricsFlags:
    metrics_port: Annotated[int | None, flag(_METRICS, "N", "Serve Prometheus metrics here; 0 picks a port.")] = None
    metrics_host: Annotated[Text, flag(_METRICS, "ADDRESS", "Where to listen. The default is 127.0.0.1.")] = None

    @contextmanager
    def serving(self) -> Iterator[None]:
        port, host = self.metrics_port, self.metrics_host or "127.0.0.1"
        if port is None:
            if self.metrics_host is not None:
                raise JobError("--metrics-host says where to serve metrics. Add --metrics-port N.")
            yield
            return
        if not 0 <= port <= 65_535:
            raise JobError(f"--metrics-port cannot be {port}. Give a number from 0 to 65535.")
        if importlib.util.find_spec("prometheus_client") is None:
            raise JobError("Metrics need prometheus_client. In the project's folder, run: pip install '.[metrics]'")
        from engine._lab.prometheus import serving

        with serving(host, port) as bound:
            say(f"Metrics are at http://{f'[{host}]' if ':' in host else host}:{bound}/metrics")
            yield
