"""Checks on what was read from storage. A valid checksum does not show that a run wrote it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import pyarrow as pa

from engine._errors import FloodmarkError, StateError
from engine._snapshot.container import damaged
from engine._spec.changes import Change, changes_between, kind_of, with_defaults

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


def check_same_job(now: Mapping[str, str], saved: Mapping[str, str], what: str, *, upgrade: bool = False) -> set[str]:
    """Compare two descriptions of a job, and return the options that an upgrade changes."""
    if kind_of(now) != kind_of(saved):
        raise StateError(
            f"The {what} is of a {kind_of(saved)}, and this is a {kind_of(now)}. Start afresh without this {what}."
        )
    changes, before = changes_between(now, saved), with_defaults(now, saved)
    refused = {name: kind for name, kind in changes.items() if not upgrade or kind is not Change.UPGRADE}
    if not refused:
        return set(changes)
    differences = [
        f"{name} was {before[name]}, and is {now.get(name, 'gone' if 'steps' in now else 'unknown to this release')}"
        for name in refused
    ]
    verdicts = {
        Change.FIXED: "No upgrade can change {}.",
        Change.MEANING: "No upgrade can take this change to {}: it alters the meaning of the time, key or partition.",
    }
    reasons = [
        text.format(" or ".join(names))
        for kind, text in verdicts.items()
        if (names := [name for name in refused if refused[name] is kind])
    ]
    cure = f"{' '.join(reasons)} Go on with the job as it was, or start afresh without this {what}."
    if not reasons:
        raise needs_upgrade("; ".join(differences), what)
    raise StateError(f"The {what} is of another job: {'; '.join(differences)}. {cure}")


def needs_upgrade(differences: str, what: str) -> StateError:
    cure = "To go on with the changed job, add upgrade=True (--upgrade)."
    return StateError(f"The {what} is of another job: {differences}. {cure}")


def check_batch(batch: pa.RecordBatch, schema: pa.Schema, nullable: Collection[str]) -> None:
    """Raise ValueError unless the batch has this schema and the kernels can follow every offset in it."""
    if batch.schema != schema:
        raise ValueError("its columns are not those that the job keeps")
    batch.validate()
    for name, column in zip(schema.names, batch.columns, strict=True):
        if column.null_count and name not in nullable:
            raise ValueError(f"the column {name!r} has nulls")
        if not pa.types.is_null(column.type):
            column.view(_unconstrained(column.type)).validate(full=True)


def _unconstrained(type: pa.DataType) -> pa.DataType:
    """Return the same layout with no rule on values, since state may keep bad UTF-8 or too long a decimal."""
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_unconstrained(field.type)) for field in type])
    if pa.types.is_large_list(type):
        return pa.large_list(_unconstrained(type.value_type))
    if pa.types.is_large_string(type):
        return pa.large_binary()
    if pa.types.is_decimal(type) or pa.types.is_temporal(type):
        return pa.binary(type.byte_width)
    return type


@contextmanager
def reading_snapshot() -> Iterator[None]:
    try:
        yield
    except StateError:
        raise
    except MemoryError:
        raise StateError(
            "The snapshot does not fit in memory, or is damaged. Restore it on a larger machine."
        ) from None
    except (FloodmarkError, ValueError) as error:
        raise damaged(error) from error
    except Exception as error:
        raise damaged(f"{type(error).__name__}: {error}") from error


def checked(schema: pa.Schema, nullable: Collection[str], batch: pa.RecordBatch) -> pa.RecordBatch:
    with reading_snapshot():
        check_batch(batch, schema, nullable)
    return batch
