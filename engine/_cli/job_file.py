"""`floodmark tune` and `floodmark doctor` take a job, a join or a flow, which `tune` can save again as a job file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from engine._api.job import Job
from engine._api.join import Join
from engine._cli.flags import FileFlags, JobFlags, with_lookup_keys
from engine._cli.flows import flow_and_sources, flow_options, sources_by_name
from engine._errors import JobError
from engine._spec.flow_steps import LOG_OPTION_NAMES
from engine._spec.joins import SIDES, read_join_toml
from engine._spec.lookups import Lookup
from engine._spec.options import load_toml
from engine._write.disk import replacing


class Described(NamedTuple):
    """This class holds what the flags and the job file describe."""

    query: Any
    sources: object
    options: dict[str, Any]
    """These are the contents of a job file for `query`, in which each log has all its options to itself."""

    def save(self, path: str, changes: Mapping[str, Mapping[str, Any]]) -> None:
        """Write a job file with these changes to each log. The only log of a job has the name ""."""
        options = dict(self.options)
        for name, own in changes.items():
            if not name:
                options |= own
            elif isinstance(self.query, Join):
                options[name] = {**options[name], **own}
            else:
                options["logs"] = {**options["logs"], name: {**options["logs"][name], **own}}
        try:
            with replacing(Path(path)) as file:
                tomli_w.dump(_for_toml(options), file)
        except OSError as error:
            raise JobError(f"Cannot write the job file {path}: {error.strerror}. Check the path.") from None


def described(job_flags: JobFlags, file_flags: FileFlags, logs: Sequence[str], **defaults: Any) -> Described:
    """Build the query and find its sources. `defaults` are options for a job that lacks them."""
    if (found := flow_and_sources(job_flags, file_flags, logs)) is not None:
        options = flow_options(job_flags) or {}
        shared = {name: options.pop(name) for name in LOG_OPTION_NAMES if name in options}
        return Described(*found, options | {"logs": {name: shared | own for name, own in options["logs"].items()}})
    if job_flags.job is not None and "match" in load_toml(job_flags.job):
        options = read_join_toml(job_flags.job)
        options |= {
            side: with_lookup_keys(options[side] | job_flags.given())
            for side in SIDES
            if isinstance(options[side], dict)
        }
        return Described(Join(**options), sources_by_name(SIDES, file_flags, logs), options)
    options = job_flags.options()
    return Described(Job(**defaults | options), file_flags.source(logs), options)


def _for_toml(value: Any) -> Any:
    """Convert a value from flags, a job file or `tune`. TOML has no null: an option is left out, and a bound empty."""
    if isinstance(value, Lookup):
        value = {"source": value.source, "on": value.on}
    if isinstance(value, Mapping):
        return {name: _for_toml(each) for name, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return ["" if each is None else _for_toml(each) for each in value]
    return value
