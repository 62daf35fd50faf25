"""The errors that Floodmark raises on purpose. Each message gives a cause and, where there is one, a cure."""

import difflib
import inspect
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FloodmarkError(Exception):
    """This is the base class of every error that Floodmark raises on purpose. A message gives a cause and a cure."""


class JobError(FloodmarkError):
    """The job's definition is invalid."""


class InputError(FloodmarkError):
    """The input cannot be read, or does not fit the job. A `push` that raises this leaves the stream as it was."""


class StateError(FloodmarkError):
    """Saved state does not fit, a limit was passed, memory ran out, or something failed after state had changed.

    A stream that raises this in the middle of a call refuses further use.
    """


class FloodmarkWarning(UserWarning):
    """The job runs, but its answer may not be the one that was meant."""


class LateRowsWarning(FloodmarkWarning):
    """Over 1 % of the rows of a call of `run`, `replay` or `write` were late.

    The command line hides this warning and prints its own, which names the flags to set.
    """


def warn(message: str, *, again: bool = False, category: type[Warning] = FloodmarkWarning) -> None:
    """Warn at the line of the user's call. With `again`, Python shows even a warning that it has shown before."""
    stack = list(traceback.walk_stack(inspect.currentframe()))
    ours = [at for at, (frame, _) in enumerate(stack) if frame.f_globals.get("__name__", "").startswith("engine.")]
    caller = min(ours[-1] + 1, len(stack) - 1)
    if again:
        warnings.warn_explicit(message, category, stack[caller][0].f_code.co_filename, stack[caller][1])
    else:
        warnings.warn(message, category, stacklevel=caller + 1)


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `name`, or lists the choices if none is close."""
    by_folded = {choice.strip().casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name[:200].strip().casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    listed = [repr(choice) for choice in by_folded.values()]
    return (
        f"Choose from {', '.join(listed[:20])}{', ...' if len(listed) > 20 else ''}." if listed else "There are none."
    )


@contextmanager
def naming_step(name: str) -> Iterator[None]:
    """Make an error in the block say which step of a flow it comes from, unless `name` is empty."""
    try:
        yield
    except (InputError, JobError) as error:
        if not name:
            raise
        cause = str(error).removeprefix("In then: ").replace("The input has", "Its input has", 1)
        error.args = (f"In {name}: {cause}",)
        raise


@contextmanager
def changing_state(advice: str = "") -> Iterator[None]:
    """Turn any exception but a FloodmarkError into a StateError. `advice` is added if memory ran out."""
    try:
        yield
    except FloodmarkError:
        raise
    except Exception as error:
        raise state_error(error, advice) from error


@contextmanager
def within_memory(advice: str) -> Iterator[None]:
    """Turn a MemoryError, including pyarrow's, into a StateError that ends with `advice`."""
    try:
        yield
    except MemoryError as error:
        raise state_error(error, advice) from error


def state_error(error: BaseException, advice: str = "") -> StateError:
    if isinstance(error, MemoryError):
        return StateError(f"The machine ran out of memory. {advice}".rstrip())
    return StateError(f"The stream failed after its state had changed: {type(error).__name__}: {error}")


AFRESH = "start afresh: remove the checkpoint folder, and use overwrite=True (--overwrite)"
