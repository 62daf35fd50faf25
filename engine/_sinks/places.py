"""Parses the paths and URIs of sinks that write files."""

import os
from pathlib import Path
from urllib.parse import quote

from pyarrow import fs

from engine._errors import JobError
from engine._sources.locations import local_path
from engine._sources.tables.members import Storage
from engine._spec.redaction import redacted, redacted_repr, split_uri


def parse_place(given: object, owner: str) -> tuple[str, Path | None]:
    """Return a path or a URI as text, with its absolute folder if that is local."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text or "\0" in text:
        raise JobError(f"{owner} takes a path or a URI, unlike {redacted_repr(given)}.")
    if (uri := split_uri(text)) is not None and "?" in uri.credentials:
        raise JobError(
            f"{redacted(text)} cannot be opened. Write a ? in its password as %3F, and an @ in an option as %40."
        )
    try:
        folder = local_path(text)
    except ValueError:
        raise JobError(f"{redacted(text)} is not a valid URI. Give {owner} the path of a folder.") from None
    return text, None if folder is None else folder.absolute()


def open_storage(text: str) -> tuple[Storage, str]:
    """Return pyarrow's file system for a URI, and the folder within it."""
    uri = split_uri(text)
    escaped = text if uri is None else "".join(uri._replace(path=quote(uri.path, safe="/%")))
    filesystem, folder = fs.FileSystem.from_uri(escaped)
    return Storage(filesystem, escaped), folder.rstrip("/")
