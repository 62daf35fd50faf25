"""Turns a library's failures into the two kinds that the protocol knows, with no secret in their messages."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from engine._errors import FloodmarkError, JobError, StateError
from engine._write.sink import Sink

_COLOURS = re.compile("\x1b\\[[0-9;]*m")
_REFUSED = re.compile(
    r"access.?denied|forbidden|permission denied|unauthori[sz]ed|no.?such.?bucket|invalid.?access.?key"
    r"|signature.?does.?not.?match|not a directory|read-only file system",
    re.IGNORECASE,
)
_UNANSWERED = re.compile(r"error sending request|timed out|service unavailable|no space left", re.IGNORECASE)


def library(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise JobError(
            f"This sink needs {error.name or module}. In the project's folder, run: pip install '.[{extra}]'"
        ) from None


@contextmanager
def translating(sink: Sink, may_pass: Callable[[BaseException], bool], hide: Callable[[str], str]) -> Iterator[None]:
    """Raise ConnectionError for a failure that `may_pass`, which the run retries, and StateError for any other."""
    try:
        yield
    except (FloodmarkError, MemoryError):
        raise
    except BaseException as error:
        # A panic in a Rust library is not an Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        cause = " ".join(_COLOURS.sub("", hide(str(error))).split())[:1000].rstrip(".") or type(error).__name__
        if isinstance(error, ConnectionError) or may_pass(error):
            raise ConnectionError(cause) from None
        raise StateError(
            f"Cannot write to {sink!r}: {cause}. Mend that, and call again: with a checkpoint nothing is lost."
        ) from None


def storage_may_recover(error: BaseException, passing: Collection[str] = ()) -> bool:
    """Whether a failure of a file system may pass. `passing` names more classes of error that may.

    The libraries raise a plain OSError whatever an object store answers, so only the text tells a refusal.
    """
    if _REFUSED.search(str(error)):
        return False
    is_named = any(kind.__name__ in passing for kind in type(error).__mro__)
    return is_named or isinstance(error, OSError) or bool(_UNANSWERED.search(str(error)))


def cannot_rewind(sink: Sink, reason: str) -> StateError:
    return StateError(
        f"rewind_to (--rewind-to) cannot remove this run's later rows from {sink!r}, because {reason}. "
        "Go back to a later call, or start afresh with a new table and a new checkpoint folder."
    )
