"""Keeps the credentials in URIs and settings out of everything that is shown or stored.

People paste passwords into URIs without escaping them, so a password may hold any of `/`, `?`, `#` and `@`.
Wherever a URI can be read in two ways, these functions hide the secrets of both readings.
"""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote

MASK = "***"
_URI = re.compile("([A-Za-z][A-Za-z0-9+.-]+://)(.*)", re.DOTALL)
# `Path("s3://bucket")` has one slash left, and a flag's value may have a name before its URI.
_UP_TO_SCHEME = re.compile("^[^:]*[A-Za-z0-9+.-]{2}://?")
_WITH_PASSWORD = re.compile(r"[^/?:]*:.*@", re.DOTALL)
_PORT_THEN_OPTIONS = re.compile(r"[^/?:@]*:[0-9]{1,5}(/[^?@]*)?\?\w+=")
_HARMLESS_OPTION = re.compile(
    r"(region|scheme|endpoint_override|anonymous|allow_\w+|\w+_timeout|retry_limit_seconds)=[\w.:/-]*"
)


class Uri(NamedTuple):
    """The parts of a URI, each with its delimiters, so that they join to the whole."""

    scheme: str
    credentials: str
    host: str
    path: str
    options: str

    @property
    def name(self) -> str:
        """The URI without its credentials and options, as `_file`, messages and checkpoints have it."""
        return self.scheme + self.host + self.path


def split_uri(text: str) -> Uri | None:
    """Return None for text that has no scheme."""
    match = _URI.fullmatch(text)
    return None if match is None else _split(match[1], match[2])


def _split(scheme: str, rest: str) -> Uri:
    # In `hdfs://host:8020/logs?user=me@realm`, the colon starts a port and not a password.
    found = None if _PORT_THEN_OPTIONS.match(rest) else _WITH_PASSWORD.match(rest)
    credentials = "" if found is None else found[0]
    place, mark, options = rest[len(credentials) :].partition("?")
    host, slash, path = place.partition("/")
    return Uri(scheme, credentials, host, slash + path, mark + options)


def _secret_options(options: str) -> list[str]:
    return [each for each in options.removeprefix("?").split("&") if each and not _HARMLESS_OPTION.fullmatch(each)]


def redacted(text: str) -> str:
    """Masks a URI's credentials, and every option that is not known to be harmless. Other text stays as it is."""
    start = _UP_TO_SCHEME.match(text)
    if start is None:
        return text
    uri = _split(start[0], text[start.end() :])
    if re.search(r"\?\w+=", uri.credentials):  # What follows the `@` may be the end of a secret option.
        return uri.scheme + MASK
    options = [each if _HARMLESS_OPTION.fullmatch(each) else MASK for each in uri.options[1:].split("&")]
    shown = uri.scheme + (f"{MASK}@" if uri.credentials else "") + uri.host + uri.path
    return f"{shown}?{'&'.join(options)}" if uri.options else shown


def redacted_repr(source: object) -> str:
    """The `repr` of a source, which may be a path or a collection of paths."""
    if isinstance(source, str):
        return repr(redacted(source))
    if isinstance(source, os.PathLike):
        return f"{type(source).__name__}({redacted(os.fsdecode(source))!r})"
    if isinstance(source, list | tuple | set | frozenset):
        items = ", ".join(map(redacted_repr, source))
        return f"({items}{',' if len(source) == 1 else ''})" if isinstance(source, tuple) else f"[{items}]"
    return repr(source)


def _secrets_in(address: str) -> list[str]:
    """Return the secrets in an address, which may lack a scheme. A user's name may be a token, so it counts too."""
    match = _URI.fullmatch(address.strip())
    rest = address if match is None else match[2]
    credentials = rest.rpartition("@")[0]
    options = [each.partition("=")[2] or each for each in _secret_options(rest.partition("?")[2])]
    return [credentials, *options]


def without_secrets(text: object, addresses: Iterable[str] = (), secrets: Iterable[str] = ()) -> str:
    """Masks what a library's message quotes of `secrets`, or of the credentials and options in `addresses`.

    A parser that stumbles over a password quotes a part of it, as in "Invalid port: 'pass'", so parts are masked too.
    """
    embedded = [each for address in addresses for each in _secrets_in(address)]
    embedded += [spell(each) for each in embedded for spell in (unquote, _escaped)]
    shown = str(text)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        shown = shown.replace(secret, MASK)
    parts = {part for each in embedded for part in (each, *re.split(r"[\W_]+", each)) if part}
    for part in sorted(parts, key=len, reverse=True):
        shown = re.sub(rf"(?<![^\W_]){re.escape(part)}(?![^\W_])", MASK, shown, flags=re.IGNORECASE)
    return re.sub(r"(?<=://)[^/\s]*@", f"{MASK}@", shown)


def _escaped(text: str) -> str:
    return quote(text, safe="", errors="replace")
