"""This module writes messages and the progress bar to standard error, and turns exceptions into exit codes."""

import errno
import functools
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from enum import StrEnum
from itertools import pairwise
from typing import Any, NoReturn

import typer
from rich.console import Console
from rich.text import Text
from typer.core import TyperGroup

from engine._errors import FloodmarkError, FloodmarkWarning, LateRowsWarning
from engine._run.progress import observing
from engine._write.checkpoints import LOGGER

CONTROL_CHARACTERS = "\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069"
"""A terminal acts on these characters instead of showing them. They include the marks that reorder text."""

_USAGE_ERROR: Any = typer.BadParameter.__base__
"""Typer exports no name for this class, which is Click's in some of its versions and its own in others."""

_CONTROL = re.compile(f"[{CONTROL_CHARACTERS}\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Escape the control characters in `text`, except those in `keep`."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


class LogFormat(StrEnum):
    text = "text"
    json = "json"


_log_format = ContextVar("log format", default=LogFormat.text)


def _log(event: str, message: str, **facts: object) -> None:
    line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, "message": message}
    print(json.dumps(line | facts), file=sys.stderr, flush=True)


class _CheckpointLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _log("checkpoint", record.getMessage(), **getattr(record, "checkpoint", {}))


@contextmanager
def _logging_as(format: LogFormat) -> Iterator[None]:
    token, handler, level = _log_format.set(format), _CheckpointLog(), LOGGER.level
    if format is LogFormat.json:
        LOGGER.addHandler(handler)
        LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)
        LOGGER.setLevel(level)
        _log_format.reset(token)


def say(message: str, label: str = "", style: str = "") -> None:
    """Print a message to standard error. Its text is never interpreted as markup."""
    if _log_format.get() is LogFormat.json:
        _log(label.lower() or "info", message)
        return
    line = Text.assemble((f"{label}: ", style) if label else "", printable(message, keep="\n"))
    Console(stderr=True, highlight=False).print(line, soft_wrap=True)


def warn(message: str) -> None:
    say(message, "Warning", "bold yellow")


def fail(message: str, code: int) -> NoReturn:
    say(message, "Error", "bold red")
    raise typer.Exit(code)


class Commands(TyperGroup):
    """The group of all commands. It makes usage errors follow `--log-format`, though the flags are not parsed."""

    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Any:
        words = sys.argv[1:] if args is None else list(args)
        if "--log-format=json" not in words and ("--log-format", "json") not in pairwise(words):
            return super().main(args, *rest, **options)
        options["standalone_mode"] = False
        try:
            sys.exit(super().main(args, *rest, **options))
        except _USAGE_ERROR as error:
            _log("error", error.format_message())
            sys.exit(error.exit_code)


def with_clean_exits(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that it ends with one message and an exit code where Python would print a traceback."""

    @functools.wraps(command)
    def logged(**values: Any) -> None:
        with _logging_as(LogFormat(values.get("log_format") or LogFormat.text)):
            guarded(**values)

    def guarded(**values: Any) -> None:
        _replace_closed_streams()
        try:
            with warnings.catch_warnings(action="default", category=FloodmarkWarning):
                warnings.simplefilter("ignore", LateRowsWarning)
                warnings.showwarning = lambda message, *_, **__: warn(str(message))
                command(**values)
            sys.stdout.flush()
        except FloodmarkError as error:
            fail(str(error), 2)
        except BrokenPipeError:
            _discard_output()
            raise typer.Exit(141) from None
        except OSError as error:
            _discard_output()
            if error.errno == errno.EBADF:
                fail("Standard output is closed. Leave it open, or write results with --out DIR.", 2)
            subject = f": {error.filename}" if error.filename else ""
            fail(f"{error.strerror or error}{subject}. Check the path, the right to use it, and the free space.", 2)
        except MemoryError:
            fail("The machine ran out of memory. Try a part of the log, or a larger machine.", 2)
        except KeyboardInterrupt as interrupt:
            fail(" ".join(["Interrupted. The results are incomplete.", *getattr(interrupt, "__notes__", ())]), 130)

    return logged


def _replace_closed_streams() -> None:
    """Replace the streams that Python has set to None, so that messages are dropped and writing results fails."""
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        sys.stdout = open(os.open(os.devnull, os.O_RDONLY), "w")  # noqa: SIM115


def _discard_output() -> None:
    """If standard output cannot take what is buffered, keep Python from trying again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def progress_bar(*, hidden: bool = False) -> Iterator[None]:
    """Show the progress of every replay in the block, if standard error is a terminal."""
    if hidden or _log_format.get() is LogFormat.json or not sys.stderr.isatty():
        yield
        return
    from rich import progress  # This import is slow, and a command in a pipe does not need it.

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)

        def show(state: Any) -> None:
            account = f"{state.stats.rows:,} rows, {state.stats.late:,} late"
            account += f", {sum(state.lag.values()):,} behind" if state.lag else ""
            total = None if state.fraction is None else 1.0
            bar.update(task, description=account, completed=state.fraction, total=total)

        with observing(show):
            yield
