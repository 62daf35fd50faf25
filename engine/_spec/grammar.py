"""The one text form of windows, strategies and aggregates: `name(argument, keyword=argument)`.

An argument is bare or in quotes. Inside quotes, a backslash escapes a quote or another backslash.
Every argument reaches its constructor as text, so Python, TOML and flags share the same checks.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from engine._errors import JobError, suggest
from engine._spec.quantities import show

T = TypeVar("T")

LONGEST_TEXT = 10_000

_CALL = re.compile(r"(\w+)\s*(?:\((.*)\))?", re.DOTALL)
_ARGUMENT = re.compile(
    r"""\s*+(?:(?P<keyword>\w++)\s*+=\s*+)?
        (?:(?P<quoted>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')\s*+|(?P<bare>[^,()="']++))
        (?:,\s*+|\Z)""",
    re.VERBOSE | re.DOTALL,
)


def quote(name: str) -> str:
    """A column or zone as an argument, quoted when it is more than a plain word or path."""
    if re.fullmatch(r"[\w./]+", name):
        return name
    return '"' + re.sub(r'(["\\])', r"\\\1", name) + '"'


def call_text(name: str, *arguments: object, **keywords: object) -> str:
    """The text of a call. Arguments that are None are left out."""
    parts = [str(argument) for argument in arguments if argument is not None]
    parts += [f"{keyword}={argument}" for keyword, argument in keywords.items() if argument is not None]
    return f"{name}({', '.join(parts)})"


def column_name(value: object, name: str) -> str:
    """Check that an argument or option, which messages call `name`, names a column."""
    if not isinstance(value, str) or not value:
        raise JobError(f"{name} must be the name of a column, not {show(value)}.")
    return str(value)


def _split(inside: str, wrong: str) -> tuple[list[str], dict[str, str]]:
    arguments: list[str] = []
    keywords: dict[str, str] = {}
    position = 0
    while position < len(inside):
        match = _ARGUMENT.match(inside, position)
        if not match:
            raise JobError(
                f"{wrong} at {show(inside[position:].strip())}. Separate arguments with commas, "
                'and put a name that holds brackets, commas or quotes in quotes, as in sum("price (net)").'
            )
        position = match.end()
        value = re.sub(r"""\\(["'\\])""", r"\1", match["quoted"][1:-1]) if match["quoted"] else match["bare"].strip()
        keyword = match["keyword"]
        if keyword in keywords:
            raise JobError(f"{wrong}: {keyword} is given twice. Remove one.")
        if keyword:
            keywords[keyword] = value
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
    arguments, keywords = _split("" if (name, inside) == ("count", "*") else inside, wrong)
    signature = inspect.signature(makers[name])
    form = f"The form is {call_text(name, *signature.parameters)}."
    for keyword in keywords.keys() - signature.parameters.keys():
        raise JobError(f"{wrong}: {name} has no argument called {show(keyword)}. {form}")
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise JobError(f"{wrong}: {error}. {form}") from None
    return makers[name](*arguments, **keywords)
