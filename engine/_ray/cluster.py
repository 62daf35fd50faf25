"""Starts or joins Ray, and runs tasks on it."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

from engine._errors import FloodmarkError, JobError, StateError, state_error
from engine._ray.pool import Ref

LOCAL = "local"
NO_ACCELERATORS = {"num_gpus": 0, "resources": {"TPU": 0}}
"""A node that detects a TPU would query the cloud's metadata service, so detection is turned off."""
_RETRIES = 3
_OOM_RETRIES = "RAY_task_oom_retries"
_STREAMED_AHEAD = 2


def _few_retries_out_of_memory() -> AbstractContextManager[object]:
    """Limit the retries of a task that Ray killed for lack of memory. `max_retries` does not apply to those."""
    return mock.patch.dict(os.environ, {_OOM_RETRIES: os.environ.get(_OOM_RETRIES, str(_RETRIES))})


def import_ray() -> Any:
    try:
        with _few_retries_out_of_memory():
            import ray
    except ImportError:
        raise JobError(
            "ray= needs Ray, which is not installed. In the project's folder, run: pip install '.[ray]'"
        ) from None
    return ray


@contextmanager
def on_loopback() -> Iterator[None]:
    """Make the nodes that start in this context stay on loopback. Start them with NO_ACCELERATORS too."""
    import_ray()
    # Without the first switch, Ray finds its address by connecting a socket to a public DNS server, and listens there.
    switches = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, switches),
        # Ray reads that switch once, on import, and the program may have imported Ray already.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage reports both off, Ray still starts the dashboard's process, which then asks
        # three clouds' metadata services where it is. No option prevents that. If a later Ray renames either
        # private name, its patch fails and nothing starts. tests/ray/test_private_parts.py guards both.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def connected(address: str, cores: int | None) -> Iterator["Cluster"]:
    """Connect to Ray, and use at most `cores`. If the program is connected already, its connection stays open."""
    ray = import_ray()
    with ExitStack() as stack:
        if not ray.is_initialized():
            if address == LOCAL:
                stack.enter_context(on_loopback())
            stack.enter_context(_few_retries_out_of_memory())
            stack.callback(ray.shutdown)
            _connect(ray, address, cores)
        elif address not in (LOCAL, "auto", ray.get_runtime_context().gcs_address):
            raise JobError(
                f"This program is connected to Ray already, and not at {address}. "
                "Use ray='auto' for that cluster, or call ray.shutdown() first."
            )
        yield Cluster(ray, cores)


def _connect(ray: Any, address: str, cores: int | None) -> None:
    local = {"num_cpus": cores, "include_dashboard": False, **NO_ACCELERATORS} if address == LOCAL else {}
    try:
        # A task's error is raised once, by us. Ray would also log a traceback for each task that waited for it.
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **local)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise JobError(
            f"Cannot use Ray at {address!r}: {cause}. Give a running cluster's HOST:PORT, 'auto' on one of its nodes, "
            "or 'local' to start one."
        ) from error


class Cluster:
    """A `Pool` of Ray tasks. Ray runs a task again when its worker dies, or when its result is lost with a node."""

    def __init__(self, ray: Any, cores: int | None) -> None:
        self._ray = ray
        resources = ray.cluster_resources()
        self.cores = cores or max(int(resources.get("CPU", 0)), 1)
        self.room = int(resources.get("object_store_memory", 0))
        self._functions: dict[tuple[Callable[..., Any], int | str], Any] = {}

    def _remote(self, task: Callable[..., Any], returns: int | str, **options: object) -> Any:
        if (task, returns) not in self._functions:
            remote = self._ray.remote(num_returns=returns, max_retries=_RETRIES, **options)
            self._functions[task, returns] = remote(task)
        return self._functions[task, returns].remote

    def put(self, value: object) -> Ref:
        return self._ray.put(value)

    def get(self, ref: Ref) -> Any:
        with self._as_our_errors():
            return self._ray.get(ref)

    def submit(self, task: Callable[..., Any], *arguments: object) -> Ref:
        return self._remote(task, 1)(*arguments)

    def spread(self, task: Callable[..., Any], *arguments: object) -> Ref:
        return self._remote(task, 1, scheduling_strategy="SPREAD")(*arguments)

    def scatter(self, count: int, task: Callable[..., Any], *arguments: object) -> list[Ref]:
        refs: list[Ref] = self._remote(task, count)(*arguments)
        return refs

    def stream(self, task: Callable[..., Iterator[Any]], *arguments: object) -> Iterator[Ref]:
        # The task reserves no core, since it mostly waits for tasks that need one. Ray has no public backpressure.
        start = self._remote(task, "streaming", num_cpus=0, _generator_backpressure_num_objects=_STREAMED_AHEAD)
        return self._with_our_errors(start(*arguments))

    def _with_our_errors(self, refs: Iterator[Ref]) -> Iterator[Ref]:
        with self._as_our_errors():
            yield from refs

    @contextmanager
    def _as_our_errors(self) -> Iterator[None]:
        errors = self._ray.exceptions
        try:
            yield
        except errors.RayError as error:
            cause: BaseException = error
            while isinstance(cause, errors.RayTaskError):
                cause = cause.cause
            if isinstance(cause, FloodmarkError):
                raise cause from None
            if not isinstance(cause, errors.RayError):
                raise state_error(cause) from error
            summary = str(cause).strip().partition("\n")[0].rstrip(".")
            raise StateError(
                f"Ray gave up on a task: {summary}. Check the nodes' memory and Ray's logs, and run again: "
                "with checkpoint=, the run goes on from its last checkpoint."
            ) from error
