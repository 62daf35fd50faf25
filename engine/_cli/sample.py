"""`floodmark sample` writes a synthetic log."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.compute as pc
import typer

from engine._arrow.types import Array
from engine._cli.terminal import say
from engine._errors import JobError
from engine._lab.samples import DEFAULT_ROWS, SCENARIOS, SCHEMA, sample_batches
from engine._write.disk import replacing

_TEXT_FORMATS = (".csv", ".jsonl", ".ndjson")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_SCENARIOS = "\n\n".join(f"{name}: {scenario.__doc__}" for name, scenario in SCENARIOS.items())


def command(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="Ending in .parquet, .arrow, .csv or .jsonl; - is CSV on standard output."),
    ],
    rows: Annotated[int, typer.Option(metavar="N", help="100 rows are a second of the log.")] = DEFAULT_ROWS,
    scenario: Annotated[str, typer.Option(metavar="NAME", help=_SCENARIOS)] = "jitter",
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same log.")] = 0,
) -> None:
    """Write a synthetic log, with the columns ts, arrival, partition, device, user and amount."""
    batches = sample_batches(scenario, rows, seed)
    if file == "-":
        _write_text(batches, sys.stdout.buffer, ".csv")
        return
    path = Path(file)
    codec = _CODECS.get(path.suffix.lower())
    ending = (path.with_suffix("") if codec else path).suffix.lower()
    if ending not in (*_TEXT_FORMATS, *(() if codec else (".parquet", ".arrow", ".feather"))):
        raise JobError(
            f"The name {file!r} does not tell a format. End it in .parquet, .arrow, .csv or .jsonl; "
            "the last two may be followed by .gz, .bz2 or .zst."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as raw, pa.output_stream(raw, compression=codec) as sink:  # type: ignore[arg-type]
        if ending in _TEXT_FORMATS:
            _write_text(batches, sink, ending)
        else:
            from pyarrow.parquet import ParquetWriter

            with (ParquetWriter if ending == ".parquet" else pa.ipc.new_file)(sink, SCHEMA) as writer:
                for batch in batches:
                    writer.write_batch(batch)
    say(f"{rows:,} rows in {file}.")


def _in_utc(times: Array) -> Array:
    """Format times as ISO 8601 in UTC, without `strftime`, which would need the system's zone files."""
    texts = times.cast(pa.timestamp(times.type.unit)).cast(pa.string())
    return pc.binary_join_element_wise(pc.replace_substring(texts, " ", "T"), "Z", "")  # type: ignore[call-overload, no-any-return]


def _write_text(batches: Iterable[pa.RecordBatch], sink: Any, ending: str) -> None:
    """Write CSV or JSON Lines with no escaping, which no value of a sample needs."""
    if ending == ".csv":
        sink.write(f"{','.join(SCHEMA.names)}\n".encode())
    for batch in batches:
        parts = []
        for number, (field, column) in enumerate(zip(SCHEMA, batch.columns, strict=True)):
            is_time = pa.types.is_timestamp(field.type)
            text = _in_utc(column) if is_time else column.cast(pa.string())
            if ending == ".csv":
                parts += ["," if number else "", text]
            else:
                quote = '"' if is_time or field.type == pa.string() else ""
                parts += [f'{"," if number else "{"}"{field.name}":{quote}', text, quote]
        lines = pc.binary_join_element_wise(*parts, "\n" if ending == ".csv" else "}\n", "")  # type: ignore[call-overload]
        sink.write("".join(lines.to_pylist()).encode())
