"""The one text form of windows, strategies and aggregates: `name(argument, keyword=argument)`.

An argument is bare, with its brackets closed, or in quotes. Inside those, a backslash escapes a quote or a backslash.
Every argument reaches its constructor as text, so Python, TOML and flags share the same checks.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import TypeVar

from engine._errors import JobError, suggest
from engine._spec.quantities import show

T = TypeVar("T")

LONGEST_TEXT = 10_000

_signature_of = lru_cache(inspect.signature)

_CALL = re.compile(r"(\w+)\s*(?:\((.*)\))?", re.DOTALL)
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_TOKEN = re.compile(rf"{_QUOTED}|[\w.]++|.", re.DOTALL)
_KEYWORD = re.compile(r"(\w++)\s*+=(?!=)\s*+")


def quote(name: str) -> str:
    """Return a column or a zone as an argument, in quotes if it is more than a plain word or path."""
    if re.fullmatch(r"[\w./]+", name):
        return name
    return '"' + re.sub(r'(["\\])', r"\\\1", name) + '"'


def call_text(name: str, *arguments: object, **keywords: object) -> str:
    """Return the text of a call, leaving out the arguments that are None."""
    parts = [str(argument) for argument in arguments if argument is not None]
    parts += [f"{keyword}={argument}" for keyword, argument in keywords.items() if argument is not None]
    return f"{name}({', '.join(parts)})"


def column_name(value: object, name: str) -> str:
    """Check that an argument or option, which messages call `name`, names a column."""
    if not isinstance(value, str) or not value:
        raise JobError(f"{name} must be the name of a column, not {show(value)}.")
    return str(value)


def tokens(text: str) -> Iterator[re.Match[str]]:
    """Yield quoted texts, words with their dots, and single characters."""
    return _TOKEN.finditer(text)


def items_of(inside: str, wrong: str) -> list[str]:
    """Split at the commas that lie outside quotes, round brackets and balanced square brackets."""
    items, start, depth = [], 0, 0
    brackets = "([" if inside.count("[") == inside.count("]") else "("
    for token in tokens(inside + ","):
        depth += (token[0] in brackets) - (token[0] in brackets.translate({40: ")", 91: "]"}))
        if token[0] == "," and not depth:
            items.append(inside[start : token.start()].strip())
            start = token.end()
        if depth < 0 or token[0] in "\"'":
            break
    if start <= len(inside) or "" in items[:-1]:
        raise JobError(
            f"{wrong} at {show(inside[start:].strip() or inside)}. Separate arguments with commas, "
            'and put a name that holds brackets, commas or quotes in quotes, as in sum("price (net)").'
        )
    return items if items[-1] else items[:-1]


def unquoted(item: str) -> str:
    return re.sub(r"""\\(["'\\])""", r"\1", item[1:-1]) if re.fullmatch(_QUOTED, item, re.DOTALL) else item


def _split(inside: str, wrong: str) -> tuple[list[str], dict[str, str]]:
    arguments: list[str] = []
    keywords: dict[str, str] = {}
    for item in items_of(inside, wrong):
        named = _KEYWORD.match(item)
        value = unquoted(item[named.end() :] if named else item)
        if named and named[1] in keywords:
            raise JobError(f"{wrong}: {named[1]} is given twice. Remove one.")
        if named:
            keywords[named[1]] = value
        elif keywords:
            raise JobError(f"{wrong}: {show(value)} follows a named argument. Name it too, or move it forward.")
        else:
            arguments.append(value)
    return arguments, keywords


def parse_call(text: str, kind: str, makers: Mapping[str, Callable[..., T]], example: str) -> T:
    """Build what `text` describes, by the maker of that name. `kind` and `example` are for error messages."""
    wrong = f"Cannot read the {kind} {show(text)}"
    if len(text) > LONGEST_TEXT:
        raise JobError(f"{wrong}: it is longer than {LONGEST_TEXT:,} characters.")
    match = _CALL.fullmatch(text.strip())
    if not match or match[1][0].isdigit():
        raise JobError(f"{wrong}. Write a name and its arguments in brackets, such as {example}.")
    name, inside = match[1].lower(), (match[2] or "").strip()
    if name not in makers:
        raise JobError(f"{wrong}: there is no {kind} called {show(match[1])}. {suggest(name, makers)}")
    arguments, keywords = _split(re.sub(r"^\*\s*(,|$)", "", inside) if name == "count" else inside, wrong)
    signature = _signature_of(makers[name])
    form = f"The form is {call_text(name, *signature.parameters)}."
    if unknown := [keyword for keyword in keywords if keyword not in signature.parameters]:
        raise JobError(f"{wrong}: {name} has no argument called {show(unknown[0])}. {form}")
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise JobError(f"{wrong}: {error}. {form}") from None
    return makers[name](*arguments, **keywords)
