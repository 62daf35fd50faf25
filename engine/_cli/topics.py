"""`kafka://HOST:PORT/TOPIC`, with the flags that go with it."""

import configparser
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine._errors import JobError
from engine._sources.kafka.description import Kafka

_SCHEME = "kafka://"


def is_topic(log: str) -> bool:
    return log.lower().startswith(_SCHEME)


def topic_of(logs: Sequence[str], flags: dict[str, Any]) -> Kafka:
    servers, slash, topic = logs[0][len(_SCHEME) :].rstrip("/").rpartition("/")
    if len(logs) > 1 or not slash or "?" in topic:
        raise JobError(
            "A topic is the whole log, and is named as kafka://HOST:PORT/TOPIC. Settings go in --kafka-config."
        )
    if flags.pop("follow", False):
        if "end" in flags:
            raise JobError("--follow never ends, so it cannot go with --end. Remove one.")
        flags["end"] = None
    if "kafka_config" in flags:
        flags["config"] = _properties(flags.pop("kafka_config"))
    for name in flags.keys() - {"format", "start", "end", "config", "column_types"}:
        raise JobError(f"--{name.replace('_', '-')} is for files, and this log is a topic. Remove it.")
    for name in ("start", "end"):
        if re.fullmatch(r"[0-9]{1,9}[=:][0-9]{1,19}(, ?[0-9]{1,9}[=:][0-9]{1,19})*", flags.get(name) or ""):
            flags[name] = {int(number): int(at) for number, at in re.findall("([0-9]+)[=:]([0-9]+)", flags[name])}
    return Kafka(servers, topic, **flags)


def _properties(path: str) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, comment_prefixes=("#", "!"), strict=False)
    try:
        lines = Path(path).read_text("utf-8-sig").replace("\\\n", "").splitlines()
        parser.read_file(["[kafka]", *map(str.strip, lines)])
    except (configparser.Error, UnicodeError):  # Their messages quote the line, which may be a secret.
        raise JobError(f"{path} must be UTF-8, with a setting on each line, as in security.protocol=ssl.") from None
    return dict(parser["kafka"])
