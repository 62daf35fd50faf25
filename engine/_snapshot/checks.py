"""Checks on what was read from storage. A valid checksum does not show that a run wrote it."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import pyarrow as pa

from engine._errors import StateError
from engine._spec.options import Options, describe

MOST_COUNT = 1 << 62
Kind = TypeVar("Kind")


def typed(value: object, kind: type[Kind], what: str) -> Kind:
    if type(value) is not kind:
        raise ValueError(f"{what} is of the wrong type")
    return value


def integers(saved: Any, names: Collection[str], low: int = 0, high: int = MOST_COUNT) -> dict[str, int]:
    for name in names:
        if not low <= typed(saved[name], int, name) <= high:
            raise ValueError(f"{name} is out of range")
    return {name: saved[name] for name in names}


def check_same_job(now: Mapping[str, str], saved: Mapping[str, str], what: str) -> None:
    """Of two descriptions. An option that was added since the state was saved had its default."""
    if ("match" in now) != ("match" in saved):
        kinds = ("a join", "a job") if "match" in saved else ("a job", "a join")
        raise StateError(f"The {what} is of {kinds[0]}, and this is {kinds[1]}. Start afresh without this {what}.")
    defaults = describe(Options(time="time", window="tumbling(1s)"))
    before = {name: defaults.get(name.rpartition(".")[2]) for name in now} | dict(saved)
    differences = [
        f"{name} was {text}, and is {now.get(name, 'unknown to this release')}"
        for name, text in before.items()
        if text != now.get(name)
    ]
    if differences:
        raise StateError(
            f"The {what} is of another job: {'; '.join(differences)}. "
            f"Go on with the job as it was, or start afresh without this {what}."
        )


def check_batch(batch: pa.RecordBatch, schema: pa.Schema, nullable: Collection[str]) -> None:
    """After this, the kernels can follow every offset in the batch."""
    if batch.schema != schema:
        raise ValueError("its columns are not those that the job keeps")
    batch.validate()
    for name, column in zip(schema.names, batch.columns, strict=True):
        if column.null_count and name not in nullable:
            raise ValueError(f"the column {name!r} has nulls")
        if not pa.types.is_null(column.type):
            column.view(_unconstrained(column.type)).validate(full=True)


def _unconstrained(type: pa.DataType) -> pa.DataType:
    """The same layout with no rule on values. State keeps input as it came, be it bad UTF-8 or too long a decimal."""
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_unconstrained(field.type)) for field in type])
    if pa.types.is_large_list(type):
        return pa.large_list(_unconstrained(type.value_type))
    if pa.types.is_large_string(type):
        return pa.large_binary()
    if pa.types.is_decimal(type) or pa.types.is_temporal(type):
        return pa.binary(type.byte_width)
    return type
