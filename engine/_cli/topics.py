"""This module makes a Kafka source from `kafka://HOST:PORT/TOPIC` and the flags that go with it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine._errors import JobError
from engine._sources.kafka.description import Kafka

_SCHEME = "kafka://"
_SETTING = re.compile(r"([a-z0-9_-]+(?:\.[a-z0-9_-]+)+|debug|log_level|acks|retries)\s*[=:\s]\s*(.*)")


def is_topic(log: str) -> bool:
    return log.lower().startswith(_SCHEME)


def topic_of(logs: Sequence[str], flags: dict[str, Any]) -> Kafka:
    servers, slash, topic = logs[0][len(_SCHEME) :].rstrip("/").rpartition("/")
    if "@" in logs[0]:
        raise JobError("Name a topic as kafka://HOST:PORT/TOPIC. A user and a password go in config (--kafka-config).")
    if len(logs) > 1 or not slash or "?" in logs[0]:
        raise JobError("A topic is the whole log: name it as kafka://HOST:PORT/TOPIC. Settings go in --kafka-config.")
    if flags.pop("follow", False):
        if "end" in flags:
            raise JobError("--follow never ends, so it cannot go with --end. Remove one.")
        flags["end"] = None
    if "kafka_config" in flags:
        flags["config"] = read_properties(flags.pop("kafka_config"))
    if for_files := flags.keys() - {"format", "start", "end", "config", "column_types"}:
        raise JobError(f"--{min(for_files).replace('_', '-')} is for files, and this log is a topic. Remove it.")
    for name in ("start", "end"):
        if re.fullmatch(r"[0-9]{1,9}[=:][0-9]{1,19}(, ?[0-9]{1,9}[=:][0-9]{1,19})*", flags.get(name) or ""):
            flags[name] = {int(number): int(at) for number, at in re.findall("([0-9]+)[=:]([0-9]+)", flags[name])}
    return Kafka(servers, topic, **flags)


def read_properties(path: str) -> dict[str, str]:
    """Read a properties file. An error never quotes a line, because the line may hold a secret."""
    settings = {}
    for number, line in enumerate(Path(path).read_text("utf-8-sig", "replace").splitlines(), 1):
        if setting := _SETTING.fullmatch(line.strip()):
            settings[setting[1]] = setting[2]
        elif line.strip()[:1] not in ("", "#", "!"):
            wanted = "a setting on each line, as in security.protocol=ssl"
            raise JobError(f"{path} must have {wanted}. Line {number} is none.")
    return settings
