"""Writes a job's options as a job file, which `--job` reads back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from engine._errors import JobError
from engine._spec.lookups import Lookup
from engine._write.disk import replacing


def _for_toml(value: Any) -> Any:
    """Convert a value from flags, a job file or `tune`. TOML has no null: an option is left out, and a bound empty."""
    if isinstance(value, Lookup):
        value = {"source": value.source, "on": value.on}
    if isinstance(value, Mapping):
        return {name: _for_toml(each) for name, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return ["" if each is None else _for_toml(each) for each in value]
    return value


def write_job_file(path: str, options: Mapping[str, Any]) -> None:
    text = tomli_w.dumps(_for_toml(options))
    try:
        with replacing(Path(path)) as file:
            file.write(text.encode())
    except OSError as error:
        raise JobError(f"Cannot write the job file {path}: {error.strerror}. Check the path.") from None
