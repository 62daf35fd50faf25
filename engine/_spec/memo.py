"""Remembers what has been derived from immutable options, since planning asks for the same thing many times."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import ref

Owner = TypeVar("Owner")
Derived = TypeVar("Derived")


def once_for_each(derive: Callable[[Owner], Derived]) -> Callable[[Owner], Derived]:
    """Keep a function's result for as long as its argument lives. The result must not refer to the argument.

    Arguments are told apart by identity: comparing options is slow, and equal jobs may have different demands.
    """
    known: dict[int, tuple[ref[Owner], Derived]] = {}

    @wraps(derive)
    def remembered(owner: Owner) -> Derived:
        if (entry := known.get(address := id(owner))) is None:
            entry = known[address] = ref(owner, lambda _: known.pop(address, None)), derive(owner)
        return entry[1]

    return remembered
