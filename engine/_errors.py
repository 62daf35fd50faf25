"""The errors that Floodmark raises on purpose. Each message gives a cause and, where there is one, a cure."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FloodmarkError(Exception):
    """The base of every error that Floodmark raises on purpose."""


class JobError(FloodmarkError):
    """The job is wrong."""


class InputError(FloodmarkError):
    """The data is wrong."""


class StateError(FloodmarkError):
    """A snapshot cannot be used, or a limit was passed."""


class FloodmarkWarning(UserWarning):
    """The job runs, but its answer may not be the one that was meant."""


class LateRowsWarning(FloodmarkWarning):
    """Many rows were late. The command line leaves this warning out, as it gives its own with flags for the cure."""


def warn(message: str, *, again: bool = False, category: type[Warning] = FloodmarkWarning) -> None:
    """With `again`, it shows even if the same has shown before."""
    if again:
        warnings.warn_explicit(message, category, __file__, 0)
    else:
        warnings.warn(message, category, stacklevel=2)


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them when none is near."""
    by_folded = {choice.strip().casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name[:200].strip().casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    listed = [repr(choice) for choice in by_folded.values()]
    return (
        f"Choose from {', '.join(listed[:20])}{', ...' if len(listed) > 20 else ''}." if listed else "There are none."
    )


@contextmanager
def changing_state(advice: str = "") -> Iterator[None]:
    """What goes wrong in here that is not one of our errors is a StateError. `advice` is for a lack of memory."""
    try:
        yield
    except FloodmarkError:
        raise
    except Exception as error:
        raise state_error(error, advice) from error


@contextmanager
def within_memory(advice: str) -> Iterator[None]:
    """pyarrow's `ArrowMemoryError` is a MemoryError too."""
    try:
        yield
    except MemoryError as error:
        raise state_error(error, advice) from error


def state_error(error: BaseException, advice: str = "") -> StateError:
    if isinstance(error, MemoryError):
        return StateError(f"The machine ran out of memory. {advice}".rstrip())
    return StateError(f"The stream failed after its state had changed: {type(error).__name__}: {error}")


AFRESH = "start afresh: remove the checkpoint folder, and use overwrite=True (--overwrite)"
