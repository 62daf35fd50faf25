"""Builds the flow of a job file for the commands `run`, `tune` and `doctor`, and finds the source of each log."""

from collections.abc import Sequence
from typing import Any

from engine._api.flow import Flow
from engine._cli.flags import FileFlags, JobFlags, with_lookup_keys
from engine._errors import JobError
from engine._spec.flow_files import FLOW_FILE_NAMES, flow_of, is_flow
from engine._spec.flow_steps import LOG_OPTION_NAMES
from engine._spec.options import check_names, load_toml
from engine._spec.redaction import redacted


def flow_options(job_flags: JobFlags) -> dict[str, Any] | None:
    """Return the contents of the job file, with the flags set for every log, or None unless it holds a flow."""
    if job_flags.job is None or not is_flow(options := load_toml(job_flags.job)):
        return None
    check_names(job_flags.job, options, FLOW_FILE_NAMES, "flow")
    given = job_flags.given()
    if name := next((name for name in given if name not in (*LOG_OPTION_NAMES, "lookup_on")), None):
        raise JobError(f"{job_flags.job} holds a flow, in which {name} belongs to a step. Set it there, not as a flag.")
    logs, given = options.get("logs", {"log": {}}), with_lookup_keys(given)
    if isinstance(logs, dict):
        options["logs"] = {name: own | given if isinstance(own, dict) else own for name, own in logs.items()}
    return options


def flow_and_sources(
    job_flags: JobFlags, file_flags: FileFlags, logs: Sequence[str]
) -> tuple[Flow, dict[str, Any]] | None:
    """Return the job file's flow and its logs' sources, given as NAME=PATH, or None unless the file holds a flow."""
    if (options := flow_options(job_flags)) is None:
        return None
    try:
        flow = flow_of(Flow, options)
    except JobError as error:
        raise JobError(f"In {job_flags.job}: {error}") from None
    return flow, sources_by_name(flow.logs, file_flags, logs)


def sources_by_name(names: Sequence[str], file_flags: FileFlags, logs: Sequence[str]) -> dict[str, Any]:
    """Return the source of each of these logs, from arguments of the form NAME=PATH."""
    paths: dict[str, list[str]] = {name: [] for name in names}
    example = " ".join(f"{name}=PATH" for name in names)
    for argument in logs:
        name, equals, path = argument.partition("=")
        if equals and name in paths:
            paths[name].append(path)
        elif len(paths) == 1:
            paths[names[0]].append(argument)
        else:
            raise JobError(f"{redacted(argument)!r} names none of the flow's logs. Give them as {example}.")
    if absent := [name for name, own in paths.items() if not own]:
        raise JobError(f"The log {absent[0]!r} has no source. Give the logs as {example}.")
    return {name: file_flags.source(own) for name, own in paths.items()}
