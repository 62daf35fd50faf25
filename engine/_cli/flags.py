"""The commands share these flags, which describe a job and its input.

A command asks for a group by a parameter of its type: ``def command(logs: Logs, job: JobFlags, ...)``.
"""

import functools
import inspect
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass, make_dataclass
from typing import Annotated, Any, get_args

import typer

from engine._cli.topics import is_topic, topic_of
from engine._errors import JobError
from engine._sources.description import Files
from engine._sources.kafka.description import Kafka
from engine._spec.lookups import Lookup, parse_lookup
from engine._spec.options import read_toml
from engine._spec.redaction import redacted

_WHAT, _WHEN, _ROWS = "Job", "Watermarks and the clock", "Times and bad rows"
_INPUT, _KAFKA = "Input files", "Kafka"
_NAMED = re.compile(r"""\s*(?:"([^"]+)"|([^=!<>()]+?))\s*=(?!=)(.*)""", re.DOTALL)

Text = str | None
Texts = list[str] | None


def flag(panel: str, value: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=value, help=help, rich_help_panel=panel, show_default=False)


def switch(panel: str, name: str, help: str) -> Any:
    return typer.Option(name, help=help, rich_help_panel=panel)


Logs = Annotated[
    list[str],
    typer.Argument(
        metavar="LOG...",
        help="Files, folders, globs, URIs or kafka://HOST:PORT/TOPIC; - is standard input.",
        show_default=False,
    ),
]


@dataclass(frozen=True)
class FileFlags:
    input_format: Annotated[
        Text, flag(_INPUT, "FORMAT", "parquet, arrow, csv or jsonl; for a topic, json, avro or protobuf.")
    ] = None
    delimiter: Annotated[Text, flag(_INPUT, "CHAR", "What separates CSV fields, such as ';' or tab.")] = None
    encoding: Annotated[Text, flag(_INPUT, "NAME", "The encoding of text, if not UTF-8.")] = None
    null_values: Annotated[
        Texts, flag(_INPUT, "TEXT", "Text that stands for null. Repeatable.", "--null-values", "--null-value")
    ] = None
    column_types: Annotated[
        Texts, flag(_INPUT, "NAME=TYPE", "Such as user=string. Repeatable.", "--column-type", "--column-types")
    ] = None
    decimal_mark: Annotated[Text, flag(_INPUT, "CHAR", "'.' or ',', for numbers such as 1,234.")] = None
    column_names: Annotated[Text, flag(_INPUT, "A,B,...", "The columns of a CSV file that has no header.")] = None
    quote: Annotated[Text, flag(_INPUT, "CHAR", "What encloses CSV fields; '' is none.")] = None
    escape: Annotated[Text, flag(_INPUT, "CHAR", "What escapes a quote in CSV, such as a backslash.")] = None
    records: Annotated[Text, flag(_INPUT, "PATH", "Where a JSON document has its list of rows.")] = None
    version: Annotated[Text, flag(_INPUT, "VERSION", "The Delta or Iceberg version, if not the latest.")] = None
    exclude: Annotated[Texts, flag(_INPUT, "GLOB", "Leave out the files or folders of this name. Repeatable.")] = None
    min_age: Annotated[Text, flag(_INPUT, "DURATION", "Leave out a file until it is this old.")] = None
    follow: Annotated[bool | None, switch(_INPUT, "--follow", "Keep reading new files, commits or messages.")] = None
    skip_changes: Annotated[
        bool | None, switch(_INPUT, "--skip-changes", "Skip a table's commits that delete or change rows already read.")
    ] = None
    start: Annotated[Text, flag(_KAFKA, "WHERE", "earliest (the default), latest, a time or offsets: 0=7,1=4.")] = None
    end: Annotated[Text, flag(_KAFKA, "WHERE", "now (the default), a time, or offsets.")] = None
    kafka_config: Annotated[Text, flag(_KAFKA, "FILE", "librdkafka's settings, as a properties file.")] = None

    def source(self, logs: Sequence[str]) -> Files | Kafka:
        types = [part for given in self.column_types or () for part in re.split(r",(?=[^,()]*=)", given)]
        given = {name: value for name, value in asdict(self).items() if value not in (None, [])}
        given["column_types"] = _parse_pairs(types, "--column-type", "user=string")
        if "input_format" in given:
            given["format"] = given.pop("input_format")
        if any(map(is_topic, logs)):
            return topic_of(logs, given)
        if for_topics := given.keys() & {"start", "end", "kafka_config"}:
            name = min(for_topics).replace("_", "-")
            raise JobError(f"--{name} is for a topic, such as kafka://localhost:9092/events.")
        return Files(logs, **given)


@dataclass(frozen=True)
class JobFlags:
    job: Annotated[Text, flag(_WHAT, "FILE.toml", "Options from a file. Flags override them.")] = None
    time: Annotated[Text, flag(_WHAT, "COLUMN", "When each event happened.")] = None
    window: Annotated[Text, flag(_WHAT, "WINDOW", "Such as 'tumbling(1m)', 'sliding(5m, 10s)', 'session(30m)'.")] = None
    key: Annotated[Texts, flag(_WHAT, "COLUMN", "Group by this column. Repeatable.")] = None
    aggregates: Annotated[
        Texts, flag(_WHAT, "NAME=AGG", "Such as 'total=sum(amount)'. Repeatable.", "--agg", "--aggregates")
    ] = None
    columns: Annotated[
        Texts, flag(_WHAT, "NAME=EXPR", "Such as 'failed=status >= 500'. Repeatable.", "--column", "--columns")
    ] = None
    where: Annotated[Text, flag(_WHAT, "EXPR", "Keep only the rows for which this is true.")] = None
    lookup: Annotated[Texts, flag(_WHAT, "COLUMN=FILE", "A table to look the column up in. Repeatable.")] = None
    lookup_on: Annotated[Texts, flag(_WHAT, "COLUMN=KEY", "The lookup's key, if named otherwise. Repeatable.")] = None
    dedupe: Annotated[Texts, flag(_WHAT, "COLUMN", "Drop rows that repeat a key and these values. Repeatable.")] = None
    dedupe_for: Annotated[Text, flag(_WHAT, "DURATION", "How long dedupe remembers a row.")] = None
    fill: Annotated[Text, flag(_WHAT, "DURATION", "Emit empty windows for this long after a key's row.")] = None
    having: Annotated[Text, flag(_WHAT, "EXPR", "Emit only the results for which this is true.")] = None
    rank: Annotated[Text, flag(_WHAT, "RANK", "Such as 'top(3, by=total)': the best keys of each window.")] = None
    then: Annotated[
        Texts, flag(_WHAT, "TOML", """A further stage, such as 'window="tumbling(1d)", key="item"'. Repeatable.""")
    ] = None
    emit: Annotated[Text, flag(_WHAT, "MODE", "final (the default), updates or changelog.")] = None
    keep: Annotated[Texts, flag(_WHAT, "COLUMN", "Keep in late and rejected rows; '*' is all. Repeatable.")] = None

    watermark: Annotated[
        Text, flag(_WHEN, "STRATEGY", "Such as 'bounded(5s)'. The default, never(), loses nothing.")
    ] = None
    allowed_lateness: Annotated[Text, flag(_WHEN, "DURATION", "How long after its end a window takes rows.")] = None
    arrival: Annotated[Text, flag(_WHEN, "COLUMN", "When each row arrived. It drives the clock.")] = None
    early: Annotated[Text, flag(_WHEN, "DURATION", "The period of provisional results.")] = None
    partition: Annotated[Text, flag(_WHEN, "COLUMN", "Each of its values has a watermark of its own.")] = None
    known_partitions: Annotated[
        Texts, flag(_WHEN, "A,B|scan", "The partitions that hold the watermark back from the start.")
    ] = None
    idle_after: Annotated[Text, flag(_WHEN, "DURATION", "Stop waiting for a partition silent for this long.")] = None
    watermark_per: Annotated[Text, flag(_WHEN, "key", "Give each key a watermark of its own.")] = None
    max_hold: Annotated[Text, flag(_WHEN, "DURATION", "The most that a slow partition holds back.")] = None
    watermark_interval: Annotated[Text, flag(_WHEN, "DURATION", "Publish the watermark on this period.")] = None
    confirm_rows: Annotated[int | None, flag(_WHEN, "N", "Believe a jump in time after this many rows.")] = None
    align: Annotated[Text, flag(_WHEN, "DURATION", "Read the files side by side, within this of each other.")] = None
    order: Annotated[Text, flag(_WHEN, "ORDER", "input (the default), or arrival to sort by it first.")] = None

    time_unit: Annotated[Text, flag(_ROWS, "UNIT", "s, ms, us or ns, for times that are numbers.")] = None
    time_format: Annotated[Text, flag(_ROWS, "FORMAT", "Such as '%d/%m/%Y %H:%M', for times that are text.")] = None
    time_zone: Annotated[Text, flag(_ROWS, "ZONE", "The zone of times written without an offset.")] = None
    ambiguous: Annotated[
        Text, flag(_ROWS, "CHOICE", "infer, earliest or latest, for a repeated local time. By default it is invalid.")
    ] = None
    on_invalid: Annotated[Text, flag(_ROWS, "ACTION", "raise (the default), reject or arrival.")] = None
    valid_range: Annotated[
        Text, flag(_ROWS, "START,END", "Reject event times outside this range. Either side may be empty.")
    ] = None
    max_future: Annotated[Text, flag(_ROWS, "DURATION", "Reject event times this far past their arrival.")] = None

    def given(self) -> dict[str, Any]:
        """Return the flags that were given, converted to options of `Job`."""
        given = {name: value for name, value in asdict(self).items() if value not in (None, []) and name != "job"}
        if self.aggregates:
            given["aggregates"] = _parse_pairs(map(_with_name, self.aggregates), "--agg", "total=sum(amount)")
        if self.columns:
            given["columns"] = _parse_pairs(self.columns, "--column", "failed=status >= 500")
        if self.keep and ("*" in self.keep or self.keep == ["true"]):
            given["keep"] = True
        if self.known_partitions:
            given["known_partitions"] = _parse_partitions(self.known_partitions)
        if self.valid_range is not None:
            given["valid_range"] = _parse_range(self.valid_range)
        if self.lookup:
            given["lookup"] = _parse_pairs(self.lookup, "--lookup", "shop=shops.csv")
        if self.then:
            given["then"] = list(map(_parse_stage, self.then))
        return given

    def options(self) -> dict[str, Any]:
        """Return the keyword arguments of `Job`: those of the job file, overridden by the flags that were given."""
        return with_lookup_keys(self.given() if self.job is None else read_toml(self.job) | self.given())


def with_lookup_keys(options: dict[str, Any]) -> dict[str, Any]:
    """Move each key in the option `lookup_on` into its lookup, changing `options` in place."""
    for name, key in _parse_pairs(options.pop("lookup_on", ()), "--lookup-on", "shop=id").items():
        if not isinstance(options.get("lookup"), dict) or name not in options["lookup"]:
            raise JobError(f"--lookup-on names the key of a lookup, and there is none of {name!r}. Add --lookup.")
        options["lookup"][name] = Lookup(parse_lookup(options["lookup"][name]).source, key)
    return options


def _parse_stage(text: str) -> dict[str, Any]:
    table = text if text.lstrip().startswith("{") else f"{{{text}}}"
    try:
        stage: dict[str, Any] = tomllib.loads(f"then = {table}")["then"]
    except (ValueError, RecursionError):
        raise JobError(
            f"--then {text[:200]!r} is not a line of TOML. Write the stage's options with text in quotes, as in "
            """--then 'window="tumbling(1d)", aggregates={total="sum(count)"}'."""
        ) from None
    return stage


def _with_name(aggregate: str) -> str:
    """Name an unnamed aggregate after itself, so that sum(amount) becomes sum_amount=sum(amount)."""
    name = "_".join(re.findall(r"\w+", aggregate))
    return aggregate if _NAMED.fullmatch(aggregate) or "(" not in aggregate else f"{name}={aggregate}"


def _parse_pairs(items: Iterable[str], flag_name: str, example: str) -> dict[str, str]:
    named = {}
    for item in items:
        match = _NAMED.fullmatch(item)
        if match is None:
            raise JobError(f"{flag_name} {redacted(item)!r} needs a name and a value, as in {flag_name} '{example}'.")
        name = match[1] or match[2]
        if name in named:
            raise JobError(f"{flag_name} gives the name {name!r} twice. Give each its own.")
        named[name] = match[3].strip()
    return named


def _parse_partitions(given: Sequence[str]) -> str | list[str]:
    """Split the values at commas. They stay text, which the engine reads as the partition column's type."""
    values = [value.strip() for item in given for value in item.split(",")]
    return "scan" if values == ["scan"] else values


def _parse_range(given: str) -> list[str]:
    bounds = re.split(r",|\.\.|/", given)
    if len(bounds) != 2:
        raise JobError(
            f"--valid-range {given!r} needs a start and an end, as in '2025-01-01,2026-01-01' or '2025-01-01,'."
        )
    return [bound.strip() for bound in bounds]


def prefixed(group: Any, prefix: str, names: Collection[str], panel: str) -> Any:
    """Make a group of the flags `names` from another group, each with a prefix, as in --right-time."""
    members = []
    for each in fields(group):
        if each.name not in names:
            continue
        kind, own = get_args(each.type)
        spelled = next(iter(own.param_decls or ()), None) if own.default is ... else own.default
        name = spelled or f"--{each.name.replace('_', '-')}"
        member = Annotated[kind, flag(panel, own.metavar, f"See {name}.", f"--{prefix}-{name[2:]}")]  # type: ignore[valid-type]
        members.append((f"{prefix}_{each.name}", member, field(default=None)))
    return make_dataclass(f"{prefix}_{group.__name__}", members, frozen=True)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees each field of a dataclass parameter as a flag, and the command the whole."""
    own = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [
        member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in own.items()
        for member in (members[name].values() if name in groups else [parameter])
    ]

    @functools.wraps(command)
    def grouped(**values: Any) -> None:
        built = {name: group(**{each: values.pop(each) for each in members[name]}) for name, group in groups.items()}
        command(**built, **values)

    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return grouped
