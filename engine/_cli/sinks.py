"""Makes the option `to` of `write` from the flags --to, --late-to and --rejected-to."""

import re
from collections.abc import Mapping, Sequence

from engine._cli.topics import is_topic, read_properties
from engine._errors import JobError
from engine._sinks.parsing import parse_sink
from engine._sources.kafka.description import Kafka
from engine._write.sink import Sink

_NAMED = re.compile(r"([^:=]+)=(.*)", re.DOTALL)


def sinks_of(
    given: Mapping[str, Sequence[str]], config_file: str | None, output: str, logs: Mapping[str, object]
) -> dict[str, Sink]:
    """Return the sink of each table.

    `given` has the values of each flag by its kind of table: "", "late" or "rejected". `logs` has the sources by the
    names that their tables begin with, which is "" for a job's only log.
    """
    texts: dict[str, str] = {}
    for kind, values in given.items():
        for value in values:
            name, text = match.groups() if (match := _NAMED.fullmatch(value)) else (None, value)
            if (table := _table_of(kind, name, output, list(logs))) in texts:
                raise JobError(f"The table {table!r} is given two sinks. Give it one.")
            texts[table] = text
    if config_file is not None and not any(map(is_topic, texts.values())):
        raise JobError("--to-kafka-config is for a sink such as --to kafka://localhost:9092/results.")
    # A topic to write to is reached like a topic to read on the same servers, unless it has settings of its own.
    shared = {each.servers: each.config for each in logs.values() if isinstance(each, Kafka)}
    own = None if config_file is None else read_properties(config_file)
    return {
        table: parse_sink(text, shared.get(text.partition("//")[2].partition("/")[0]) if own is None else own)
        for table, text in texts.items()
    }


def _table_of(kind: str, name: str | None, output: str, logs: list[str]) -> str:
    if not kind:
        return name or output
    if name is None and len(logs) > 1:
        raise JobError(f"Each log has {kind} rows of its own. Say whose they are, as in --{kind}-to {logs[0]}=SINK.")
    prefix = logs[0] if name is None else name
    return f"{prefix}_{kind}" if prefix else kind
