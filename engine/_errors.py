"""The errors that Floodmark raises on purpose. Each message gives a cause and, where there is one, a cure."""

import difflib
from collections.abc import Iterable


class FloodmarkError(Exception):
    """The base of every error that Floodmark raises on purpose."""


class JobError(FloodmarkError):
    """The job is wrong."""


class InputError(FloodmarkError):
    """The data is wrong."""


class StateError(FloodmarkError):
    """A snapshot cannot be used, or a limit was passed."""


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
